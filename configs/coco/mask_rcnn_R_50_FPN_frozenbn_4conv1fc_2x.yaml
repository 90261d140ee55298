# Table 5, row 1: a BN* body and a 4conv1fc box head without a norm.
_BASE_: mask_rcnn_R_50_FPN_frozenbn_gn_boxhead_2x.yaml
MODEL:
  ROI_BOX_HEAD:
    NORM: ""
