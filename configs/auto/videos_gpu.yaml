# What train starts from for labelled videos on a GPU. The clips and the length then follow the data.
_BASE_: videos_cpu.yaml
MODEL:
  BACKBONE:
    FREEZE_AT: 0
  GN:
    RECOMPUTE: cheap
    CHANNELS_LAST: True
  CLASSIFIER:
    DROPOUT: 0.5
TEST:
  NUM_CLIPS: 10
  EVAL_PERIOD: 125
SOLVER:
  OPTIMIZER: AdamW
  BACKBONE_LR_FACTOR: 0.1
  IMS_PER_BATCH: 16
  CHECKPOINT_PERIOD: 1000
  AMP:
    ENABLED: True
