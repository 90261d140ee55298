# Table 2: GN at 2 images on each of 8 devices. The rate is 0.1 x 2/32, for the same 100 epochs.
_BASE_: resnet_50_gn.yaml
SOLVER:
  IMS_PER_BATCH: 16
  BASE_LR: 0.00625
  STEPS: [2402400, 4804800, 7207200]
  MAX_ITER: 8008000
