# The architecture alone: GN in the ResNet, the FPN, a 4conv1fc box head and the mask head.
VERSION: 2
MODEL:
  META_ARCHITECTURE: GNGeneralizedRCNN
  MASK_ON: True
  BACKBONE:
    NAME: build_gn_resnet_fpn_backbone
  RESNETS:
    NORM: GN
    STRIDE_IN_1X1: False
    OUT_FEATURES: [res2, res3, res4, res5]
  FPN:
    NORM: GN
    IN_FEATURES: [res2, res3, res4, res5]
  ANCHOR_GENERATOR:
    SIZES: [[32], [64], [128], [256], [512]]
  RPN:
    IN_FEATURES: [p2, p3, p4, p5, p6]
    PRE_NMS_TOPK_TRAIN: 2000
    PRE_NMS_TOPK_TEST: 1000
    POST_NMS_TOPK_TRAIN: 1000
  ROI_HEADS:
    NAME: StandardROIHeads
    IN_FEATURES: [p2, p3, p4, p5]
  ROI_BOX_HEAD:
    NAME: GNConvFCHead
    NORM: GN
    NUM_CONV: 4
    NUM_FC: 1
    POOLER_RESOLUTION: 7
  ROI_MASK_HEAD:
    NAME: GNMaskHead
    NORM: GN
    NUM_CONV: 4
