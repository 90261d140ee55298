# The quick preset's small images and slim heads on a pre-trained GN ResNet-50.
_BASE_: mask_rcnn_gn.yaml
MODEL:
  WEIGHTS: hf://timm/resnet50_gn.a1h_in1k
  GN:
    NUM_GROUPS: 32
  BACKBONE:
    FREEZE_AT: 2
  RESNETS:
    DEPTH: 50
    STEM_OUT_CHANNELS: 64
    RES2_OUT_CHANNELS: 256
  FPN:
    OUT_CHANNELS: 64
  ROI_BOX_HEAD:
    CONV_DIM: 64
  ROI_MASK_HEAD:
    CONV_DIM: 64
SOLVER:
  BASE_LR: 0.0004
  WARMUP_ITERS: 30
  MAX_ITER: 400
