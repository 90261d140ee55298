# Mask R-CNN as the GN paper trained it in Detectron, where that differs from detectron2's defaults.
VERSION: 2
MODEL:
  META_ARCHITECTURE: GNGeneralizedRCNN
  WEIGHTS: catalog://ImageNetPretrained/FAIR/R-50-GN
  MASK_ON: True
  PIXEL_MEAN: [102.9801, 115.9465, 122.7717]
  GN:
    IGNORE_PADDING: False
  RESNETS:
    NORM: GN
    STRIDE_IN_1X1: False
  RPN:
    SMOOTH_L1_BETA: 0.1111111111111111
    BOUNDARY_THRESH: 0
  ROI_BOX_HEAD:
    POOLER_TYPE: ROIAlign
    SMOOTH_L1_BETA: 1.0
  ROI_MASK_HEAD:
    NAME: GNMaskHead
    POOLER_TYPE: ROIAlign
    MSRA_PREDICTOR: True
DATASETS:
  TRAIN: [coco_2017_train]
  TEST: [coco_2017_val]
INPUT:
  MIN_SIZE_TRAIN: [800]
SOLVER:
  WARMUP_ITERS: 500
  WARMUP_FACTOR: 0.3333333333333333
  # Biases, GN's beta among them, learn at twice the rate and do not decay.
  BIAS_LR_FACTOR: 2.0
  WEIGHT_DECAY_BIAS: 0.0
