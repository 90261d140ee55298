# Table 1's footnote: weight normalization.
_BASE_: resnet_50_gn.yaml
MODEL:
  RESNETS:
    NORM: WN
