# mmdetection's GN+WS model. Give --weights: a backbone trained with imagenet/resnet_50_gn_ws.yaml.
_BASE_: base_fpn.yaml
MODEL:
  WEIGHT_STANDARDIZATION: True
DATASETS:
  TRAIN: [coco_2017_train]
  TEST: [coco_2017_val]
INPUT:
  MIN_SIZE_TRAIN: [800]
SOLVER:
  IMS_PER_BATCH: 16
  MICRO_BATCH: 2
  BASE_LR: 0.02
  WARMUP_ITERS: 500
  STEPS: [120000, 160000]
  MAX_ITER: 180000
