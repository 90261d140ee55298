# Table 4: C4 with BN*.
_BASE_: mask_rcnn_R_50_C4_gn_2x.yaml
MODEL:
  WEIGHTS: detectron2://ImageNetPretrained/MSRA/R-50.pkl
  RESNETS:
    NORM: FrozenBN
    STRIDE_IN_1X1: True
