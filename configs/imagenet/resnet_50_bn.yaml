# Table 1: ResNet-50 with BN, whose statistics are over 32 images.
_BASE_: resnet_50_gn.yaml
MODEL:
  RESNETS:
    NORM: BN
