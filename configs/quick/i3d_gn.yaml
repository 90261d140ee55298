# A slim I3D that learns a few actions from scratch in minutes on a CPU.
_BASE_: ../kinetics/i3d_R_50_gn_32x2.yaml
MODEL:
  WEIGHTS: ""
  GN:
    NUM_GROUPS: 8
  RESNETS:
    STEM_OUT_CHANNELS: 8
  CLASSIFIER:
    DROPOUT: 0.2
INPUT:
  MIN_SIZE_TRAIN: [64, 80]
  MIN_SIZE_TEST: 64
  CROP_SIZE: 64
  VIDEO:
    NUM_FRAMES: 16
    STRIDE: 2
TEST:
  # On maps this small the network learns where the borders are, so test views keep the training crop's size.
  NUM_CROPS: 3
DATALOADER:
  NUM_WORKERS: 1
SOLVER:
  OPTIMIZER: AdamW
  IMS_PER_BATCH: 8
  MICRO_BATCH: 8
  BASE_LR: 0.002
  WEIGHT_DECAY: 0.05
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 30
  STEPS: []
  MAX_ITER: 500
  CHECKPOINT_PERIOD: 100
