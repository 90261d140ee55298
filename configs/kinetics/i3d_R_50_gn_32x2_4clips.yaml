# Table 8: GN, 32 frames, 4 clips a device. Rate and length follow the linear rule.
_BASE_: i3d_R_50_gn_32x2.yaml
SOLVER:
  IMS_PER_BATCH: 32
  MICRO_BATCH: 4
  BASE_LR: 0.005
  STEPS: [300000, 600000]
  MAX_ITER: 800000
