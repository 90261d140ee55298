# What train starts from for labelled videos on a CPU. The clips and the length then follow the data.
_BASE_: ../kinetics/i3d_R_50_gn_32x2.yaml
MODEL:
  WEIGHTS: hf://timm/resnet50.tv_in1k
  BACKBONE:
    FREEZE_AT: 2
  GN:
    # Small maps need little memory, and under wide layers they are slow in channels_last.
    RECOMPUTE: none
    CHANNELS_LAST: False
  I3D:
    MOTION_GAIN: 10.0
  CLASSIFIER:
    DROPOUT: 0.2
DATASETS:
  HOLD_OUT_GROUPS: True
TEST:
  NUM_CLIPS: 4
  KEEP_BEST: True
  EVAL_PERIOD: 250
SOLVER:
  OPTIMIZER: Muon
  IMS_PER_BATCH: 8
  MICRO_BATCH: 8
  BASE_LR: 0.001
  BACKBONE_LR_FACTOR: 0.3
  WEIGHT_DECAY: 0.05
  WEIGHT_DECAY_BIAS: 0.0
  LR_SCHEDULER_NAME: WarmupCosineLR
  STEPS: []
  WARMUP_ITERS: 50
  MAX_ITER: 1000
  CHECKPOINT_PERIOD: 200
  KEEP_CHECKPOINTS: 0
