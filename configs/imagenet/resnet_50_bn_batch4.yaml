# Table 2: BN with statistics over 4 images.
_BASE_: resnet_50_gn_batch4.yaml
MODEL:
  RESNETS:
    NORM: BN
  BN:
    BATCH: 4
