# Section 4.2: a BN* body and BN in the box head, over the RoIs of each GPU. Published: about 9 box AP lower.
_BASE_: mask_rcnn_R_50_FPN_frozenbn_gn_boxhead_2x.yaml
MODEL:
  ROI_BOX_HEAD:
    NORM: BN
