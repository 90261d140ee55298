# A slim RetinaNet with GN in its head, to train from scratch.
_BASE_: mask_rcnn_gn.yaml
MODEL:
  META_ARCHITECTURE: GNRetinaNet
  MASK_ON: False
  FPN:
    IN_FEATURES: [res3, res4, res5]
  ANCHOR_GENERATOR:
    SIZES: [[16, 20, 25], [32, 40, 51], [64, 81, 102], [128, 161, 203], [256, 323, 406]]
  RETINANET:
    NORM: GN
    NUM_CONVS: 2
    SMOOTH_L1_LOSS_BETA: 0.0
