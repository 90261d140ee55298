# VGG-16 with BN after each conv.
_BASE_: vgg_16_gn.yaml
MODEL:
  VGG:
    NORM: BN
