# Table 2: BN with statistics over 2 images.
_BASE_: resnet_50_gn_batch2.yaml
MODEL:
  RESNETS:
    NORM: BN
  BN:
    BATCH: 2
