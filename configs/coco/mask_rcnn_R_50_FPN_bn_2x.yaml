# Section 4.2: the BN* baseline with its BN left to train on each GPU's two images. Published: about 6 box AP lower.
_BASE_: mask_rcnn_R_50_FPN_frozenbn_2x.yaml
MODEL:
  RESNETS:
    NORM: BN
