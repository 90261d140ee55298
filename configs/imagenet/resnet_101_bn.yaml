# ResNet-101 with BN at 32 images a device.
_BASE_: resnet_50_bn.yaml
MODEL:
  RESNETS:
    DEPTH: 101
