# ResNet-101 with BN at 2 images a device.
_BASE_: resnet_50_bn_batch2.yaml
MODEL:
  RESNETS:
    DEPTH: 101
