# What train starts from for labelled images on a CPU. The sizes and the length then follow the data.
_BASE_: ../imagenet/resnet_50_gn.yaml
MODEL:
  WEIGHTS: hf://timm/resnet18.tv_in1k
  BACKBONE:
    FREEZE_AT: 2
  GN:
    # Small maps need little memory, and under wide layers they are slow in channels_last.
    RECOMPUTE: none
    CHANNELS_LAST: False
  RESNETS:
    DEPTH: 18
    RES2_OUT_CHANNELS: 64
INPUT:
  COLOR_JITTER: 0.2
  PCA_LIGHTING: 0.0
DATASETS:
  HOLD_OUT_GROUPS: True
TEST:
  MEDIAN_EPOCHS: 0
  KEEP_BEST: True
  EVAL_PERIOD: 250
SOLVER:
  OPTIMIZER: Muon
  IMS_PER_BATCH: 16
  MICRO_BATCH: 16
  BASE_LR: 0.002
  BACKBONE_LR_FACTOR: 0.3
  WEIGHT_DECAY: 0.05
  WEIGHT_DECAY_NORM: 0.0
  WEIGHT_DECAY_BIAS: 0.0
  LR_SCHEDULER_NAME: WarmupCosineLR
  STEPS: []
  WARMUP_ITERS: 50
  MAX_ITER: 1000
  CHECKPOINT_PERIOD: 500
  KEEP_CHECKPOINTS: 0
