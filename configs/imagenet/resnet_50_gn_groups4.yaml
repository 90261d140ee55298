# Table 3: 4 groups.
_BASE_: resnet_50_gn.yaml
MODEL:
  GN:
    NUM_GROUPS: 4
