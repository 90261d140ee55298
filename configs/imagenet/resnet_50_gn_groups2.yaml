# Table 3: 2 groups.
_BASE_: resnet_50_gn.yaml
MODEL:
  GN:
    NUM_GROUPS: 2
