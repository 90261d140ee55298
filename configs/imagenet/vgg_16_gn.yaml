# VGG-16 with GN after each conv. 100 epochs at batch 256, with drops at 30, 60 and 80.
_BASE_: resnet_50_gn.yaml
MODEL:
  BACKBONE:
    NAME: build_vgg_backbone
  VGG:
    NORM: GN
  RESNETS:
    NORM: ""
    ZERO_LAST_GAMMA: False
  CLASSIFIER:
    DROPOUT: 0.5
SOLVER:
  BASE_LR: 0.01
  WEIGHT_DECAY: 0.0005
  WEIGHT_DECAY_NORM: 0.0005
  STEPS: [150150, 300300, 400400]
