# Table 1: Instance Norm, which is also one channel a group in Table 3.
_BASE_: resnet_50_gn.yaml
MODEL:
  RESNETS:
    NORM: IN
