# Table 7: R50 with GN from scratch.
_BASE_: mask_rcnn_R_50_FPN_gn_3x.yaml
MODEL:
  WEIGHTS: ""
  BACKBONE:
    FREEZE_AT: 0
