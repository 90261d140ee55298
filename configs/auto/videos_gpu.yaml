# What train starts from for labelled videos on a GPU. The clips and the length then follow the data.
_BASE_: videos_cpu.yaml
MODEL:
  BACKBONE:
    FREEZE_AT: 0
  CLASSIFIER:
    DROPOUT: 0.5
TEST:
  NUM_CLIPS: 10
  EVAL_PERIOD: 125
SOLVER:
  IMS_PER_BATCH: 16
  CHECKPOINT_PERIOD: 1000
  AMP:
    ENABLED: True
