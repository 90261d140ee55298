# The small ResNet of the studies norms and groups: the first stages of a slim ResNet-18.
# A step takes 32 images on each of 2 imagined devices, and the studies give BN its statistics over each 32.
# In so few steps, it learns faster with the standard initialisation and without a zero last gamma.
VERSION: 2
MODEL:
  META_ARCHITECTURE: Classifier
  PIXEL_MEAN: [127.5, 127.5, 127.5]
  PIXEL_STD: [64.0, 64.0, 64.0]
  BACKBONE:
    NAME: build_gn_resnet_backbone
    FREEZE_AT: 0
  RESNETS:
    DEPTH: 18
    NORM: GN
    STEM_OUT_CHANNELS: 8
    RES2_OUT_CHANNELS: 8
    OUT_FEATURES: [res3]
  GN:
    NUM_GROUPS: 4
    RECOMPUTE: none
  CLASSIFIER:
    INIT: standard
DATASETS:
  TRAIN: [shapeset]
  TEST: [shapeset]
INPUT:
  FORMAT: RGB
  SMALL_IMAGES: True
  CROP_SIZE: 32
  MIN_SIZE_TEST: 36
DATALOADER:
  NUM_WORKERS: 0
SOLVER:
  IMS_PER_BATCH: 64
  MICRO_BATCH: 256
  BASE_LR: 0.025
  NESTEROV: True
  WEIGHT_DECAY_NORM: 0.0001
  WARMUP_ITERS: 35
  STEPS: [2550, 2880]
  MAX_ITER: 3000
  KEEP_CHECKPOINTS: 1
