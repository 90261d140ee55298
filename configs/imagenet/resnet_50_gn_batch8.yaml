# Table 2: GN at 8 images on each of 8 devices. The rate is 0.1 x 8/32, for the same 100 epochs.
_BASE_: resnet_50_gn.yaml
SOLVER:
  IMS_PER_BATCH: 64
  BASE_LR: 0.025
  STEPS: [600600, 1201200, 1801800]
  MAX_ITER: 2002000
