# Table 2: BN with statistics over 16 images.
_BASE_: resnet_50_gn_batch16.yaml
MODEL:
  RESNETS:
    NORM: BN
  BN:
    BATCH: 16
