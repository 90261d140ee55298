# Table 6: R50 with GN, long.
_BASE_: mask_rcnn_R_50_FPN_gn_2x.yaml
SOLVER:
  STEPS: [210000, 250000]
  MAX_ITER: 270000
