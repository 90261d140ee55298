# The MLP of the study init: Glorot & Bengio's, but narrower, with larger batches and far fewer of them.
_BASE_: ../glorot/base_mlp.yaml
MODEL:
  MLP:
    WIDTH: 128
SOLVER:
  IMS_PER_BATCH: 20
  BASE_LR: 0.1
  STEPS: [28800]
  MAX_ITER: 32000
  CHECKPOINT_PERIOD: 5000
  KEEP_CHECKPOINTS: 1
TEST:
  EVAL_PERIOD: 0
MONITOR:
  PERIOD: 1280
