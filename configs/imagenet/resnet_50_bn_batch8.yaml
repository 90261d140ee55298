# Table 2: BN with statistics over 8 images.
_BASE_: resnet_50_gn_batch8.yaml
MODEL:
  RESNETS:
    NORM: BN
  BN:
    BATCH: 8
