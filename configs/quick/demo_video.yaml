# The demo's video model: the quick preset on short clips of moving shapes.
_BASE_: i3d_gn.yaml
SEED: 0
MODEL:
  GN:
    RECOMPUTE: none  # There is no memory to save.
INPUT:
  RANDOM_FLIP: none  # It would turn left into right.
  MIN_SIZE_TRAIN: [64, 64]
  VIDEO:
    NUM_FRAMES: 8
    STRIDE: 2
TEST:
  NUM_CLIPS: 3
  NUM_CROPS: 1  # The videos are square.
SOLVER:
  WARMUP_ITERS: 10
  MAX_ITER: 450
MONITOR:
  PERIOD: 225
  PROBE_SIZE: 4
