# Table 2: GN at 4 images on each of 8 devices. The rate is 0.1 x 4/32, for the same 100 epochs.
_BASE_: resnet_50_gn.yaml
SOLVER:
  IMS_PER_BATCH: 32
  BASE_LR: 0.0125
  STEPS: [1201200, 2402400, 3603600]
  MAX_ITER: 4004000
