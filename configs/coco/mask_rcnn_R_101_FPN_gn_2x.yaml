# Table 6: R101 with GN.
_BASE_: mask_rcnn_R_50_FPN_gn_2x.yaml
MODEL:
  WEIGHTS: catalog://ImageNetPretrained/FAIR/R-101-GN
  RESNETS:
    DEPTH: 101
