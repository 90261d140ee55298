# The architecture of torchvision's maskrcnn_resnet50_fpn.
_BASE_: ../coco/base_fpn.yaml
MODEL:
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  RESNETS:
    NORM: FrozenBN
  FPN:
    NORM: ""
  ANCHOR_GENERATOR:
    NAME: RoundedAnchorGenerator
  ROI_BOX_HEAD:
    NORM: ""
    NUM_CONV: 0
    NUM_FC: 2
    POOLER_TYPE: ROIAlign
    POOLER_SAMPLING_RATIO: 2
  ROI_MASK_HEAD:
    NORM: ""
    POOLER_TYPE: ROIAlign
    POOLER_SAMPLING_RATIO: 2
INPUT:
  FORMAT: RGB
