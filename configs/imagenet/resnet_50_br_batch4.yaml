# Batch Renorm with statistics over 4 images, at the default limits: r 1.5 and d 0.5.
_BASE_: resnet_50_bn_batch4.yaml
MODEL:
  RESNETS:
    NORM: BR
