# Table 4: C4 with GN.
_BASE_: base_paper.yaml
MODEL:
  BACKBONE:
    NAME: build_gn_resnet_backbone
  ROI_HEADS:
    NAME: GNRes5ROIHeads
SOLVER:
  IMS_PER_BATCH: 8
  MICRO_BATCH: 1
  BASE_LR: 0.01
  STEPS: [240000, 320000]
  MAX_ITER: 360000
