# VGG-16 without a norm.
_BASE_: vgg_16_gn.yaml
MODEL:
  VGG:
    NORM: ""
