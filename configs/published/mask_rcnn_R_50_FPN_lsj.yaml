# The architecture of detectron2's large-scale jitter models, which it defines in Python.
_BASE_: ../coco/base_fpn.yaml
MODEL:
  BACKBONE:
    FREEZE_AT: 0
  RESNETS:
    NORM: SyncBN
    STRIDE_IN_1X1: True
  FPN:
    NORM: SyncBN
  RPN:
    CONV_DIMS: [-1, -1]
  ROI_BOX_HEAD:
    NORM: SyncBN
  ROI_MASK_HEAD:
    NORM: SyncBN
