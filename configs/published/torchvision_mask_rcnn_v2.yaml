# The architecture of torchvision's maskrcnn_resnet50_fpn_v2.
_BASE_: torchvision_mask_rcnn.yaml
MODEL:
  BACKBONE:
    FREEZE_AT: 0
  RESNETS:
    NORM: BN
  FPN:
    NORM: BN
  RPN:
    CONV_DIMS: [-1, -1]
  ROI_BOX_HEAD:
    NORM: BN
    NUM_CONV: 4
    NUM_FC: 1
  ROI_MASK_HEAD:
    NORM: BN
