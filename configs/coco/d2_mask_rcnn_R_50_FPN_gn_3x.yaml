# detectron2's stronger GN recipe: scale jitter, aligned RoIAlign and L1 loss.
_BASE_: base_fpn.yaml
MODEL:
  WEIGHTS: catalog://ImageNetPretrained/FAIR/R-50-GN
DATASETS:
  TRAIN: [coco_2017_train]
  TEST: [coco_2017_val]
INPUT:
  MIN_SIZE_TRAIN: [640, 672, 704, 736, 768, 800]
SOLVER:
  IMS_PER_BATCH: 16
  MICRO_BATCH: 2
  BASE_LR: 0.02
  STEPS: [210000, 250000]
  MAX_ITER: 270000
