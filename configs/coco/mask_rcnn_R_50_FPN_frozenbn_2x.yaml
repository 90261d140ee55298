# Table 6: the R50 BN* baseline, with the 2fc box head.
_BASE_: mask_rcnn_R_50_FPN_frozenbn_4conv1fc_2x.yaml
MODEL:
  ROI_BOX_HEAD:
    NUM_CONV: 0
    NUM_FC: 2
