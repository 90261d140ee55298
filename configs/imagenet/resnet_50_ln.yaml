# Table 1: Layer Norm, which is also one group in Table 3.
_BASE_: resnet_50_gn.yaml
MODEL:
  RESNETS:
    NORM: LN
