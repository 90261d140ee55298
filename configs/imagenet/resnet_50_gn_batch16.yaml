# Table 2: GN at 16 images on each of 8 devices. The rate is 0.1 x 16/32, for the same 100 epochs.
_BASE_: resnet_50_gn.yaml
SOLVER:
  IMS_PER_BATCH: 128
  BASE_LR: 0.05
  STEPS: [300300, 600600, 900900]
  MAX_ITER: 1001000
