# Table 5, row 2: a BN* body and GN in the box head.
_BASE_: mask_rcnn_R_50_FPN_gn_body_boxhead_2x.yaml
MODEL:
  WEIGHTS: detectron2://ImageNetPretrained/MSRA/R-50.pkl
  RESNETS:
    NORM: FrozenBN
    STRIDE_IN_1X1: True
  FPN:
    NORM: ""
