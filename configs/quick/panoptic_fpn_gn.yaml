# A slim Panoptic FPN, to train from scratch.
_BASE_: mask_rcnn_gn.yaml
MODEL:
  META_ARCHITECTURE: GNPanopticFPN
  SEM_SEG_HEAD:
    NAME: GNSemSegFPNHead
    CONVS_DIM: 32
    LOSS_WEIGHT: 0.5
  PANOPTIC_FPN:
    COMBINE:
      STUFF_AREA_LIMIT: 256
