# detectron2's GN recipe from scratch.
_BASE_: d2_mask_rcnn_R_50_FPN_gn_3x.yaml
MODEL:
  WEIGHTS: ""
  BACKBONE:
    FREEZE_AT: 0
