# ResNet-101 with GN at 32 images a device.
_BASE_: resnet_50_gn.yaml
MODEL:
  RESNETS:
    DEPTH: 101
