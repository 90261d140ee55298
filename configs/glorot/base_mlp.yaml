# Glorot & Bengio's MLP: five hidden layers of 1,000, and plain SGD on batches of ten from Shapeset.
# The paper gives no rates. It chose one for each net on validation data.
VERSION: 2
MODEL:
  META_ARCHITECTURE: Classifier
  PIXEL_MEAN: [0.0, 0.0, 0.0]
  PIXEL_STD: [255.0, 255.0, 255.0]
  BACKBONE:
    NAME: build_mlp_backbone
    FREEZE_AT: 0
  RESNETS:
    NORM: ""
  MLP:
    DEPTH: 5
    WIDTH: 1000
DATASETS:
  TRAIN: [shapeset]
  TEST: [shapeset]
INPUT:
  CROP_SIZE: 32
  RANDOM_FLIP: none
DATALOADER:
  NUM_WORKERS: 0
SOLVER:
  IMS_PER_BATCH: 10
  MICRO_BATCH: 1000
  BASE_LR: 0.01
  MOMENTUM: 0.0
  WEIGHT_DECAY: 0.0
  WARMUP_ITERS: 0
  STEPS: []
  MAX_ITER: 5000000
  CHECKPOINT_PERIOD: 50000
TEST:
  EVAL_PERIOD: 50000
MONITOR:
  PERIOD: 50000
  PROBE_SIZE: 300
