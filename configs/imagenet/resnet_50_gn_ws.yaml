# GN with weight standardization, on the same recipe.
_BASE_: resnet_50_gn.yaml
MODEL:
  WEIGHT_STANDARDIZATION: True
