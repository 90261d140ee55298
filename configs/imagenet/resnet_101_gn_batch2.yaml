# ResNet-101 with GN at 2 images a device.
_BASE_: resnet_50_gn_batch2.yaml
MODEL:
  RESNETS:
    DEPTH: 101
