# Table 3: 32 channels a group.
_BASE_: resnet_50_gn.yaml
MODEL:
  GN:
    CHANNELS_PER_GROUP: 32
