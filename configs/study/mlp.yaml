# The MLP of the study init: Glorot & Bengio's, but narrower, with larger batches and far fewer of them.
_BASE_: ../glorot/base_mlp.yaml
MODEL:
  MLP:
    WIDTH: 128
SOLVER:
  IMS_PER_BATCH: 50
  BASE_LR: 0.1
  STEPS: [8100]
  MAX_ITER: 9000
  CHECKPOINT_PERIOD: 5000
  KEEP_CHECKPOINTS: 1
TEST:
  EVAL_PERIOD: 0
MONITOR:
  PERIOD: 360
