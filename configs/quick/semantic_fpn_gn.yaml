# A slim semantic FPN, to train from scratch.
_BASE_: mask_rcnn_gn.yaml
MODEL:
  META_ARCHITECTURE: GNSemanticSegmentor
  MASK_ON: False
  SEM_SEG_HEAD:
    NAME: GNSemSegFPNHead
    CONVS_DIM: 32
