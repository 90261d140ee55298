# Beside Table 4: C4 with LN. No LN backbone is published, so give your own as MODEL.WEIGHTS.
_BASE_: mask_rcnn_R_50_C4_gn_2x.yaml
MODEL:
  WEIGHTS: ""
  RESNETS:
    NORM: LN
