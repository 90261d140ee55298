# Table 6: the R101 BN* baseline.
_BASE_: mask_rcnn_R_50_FPN_frozenbn_2x.yaml
MODEL:
  WEIGHTS: detectron2://ImageNetPretrained/MSRA/R-101.pkl
  RESNETS:
    DEPTH: 101
