# Table 5, row 3: GN in the body and the box head.
_BASE_: mask_rcnn_R_50_FPN_gn_2x.yaml
MODEL:
  ROI_MASK_HEAD:
    NORM: ""
