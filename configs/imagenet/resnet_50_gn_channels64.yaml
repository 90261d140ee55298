# Table 3: 64 channels a group.
_BASE_: resnet_50_gn.yaml
MODEL:
  GN:
    CHANNELS_PER_GROUP: 64
