# Table 3: 64 groups.
_BASE_: resnet_50_gn.yaml
MODEL:
  GN:
    NUM_GROUPS: 64
