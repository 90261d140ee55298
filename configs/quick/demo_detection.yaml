# The demo's detector: the quick preset at the size of Shapeset's 128x128 scenes.
_BASE_: mask_rcnn_gn.yaml
SEED: 0
MODEL:
  GN:
    NUM_GROUPS: 16
    RECOMPUTE: none  # There is no memory to save.
  RESNETS:
    OUT_FEATURES: [res2, res3, res4]
  FPN:
    IN_FEATURES: [res2, res3, res4]
  ANCHOR_GENERATOR:
    SIZES: [[32], [64]]
  RPN:
    IN_FEATURES: [p3, p4]
    POST_NMS_TOPK_TRAIN: 64
    POST_NMS_TOPK_TEST: 50
  ROI_HEADS:
    IN_FEATURES: [p2]
    BATCH_SIZE_PER_IMAGE: 24
    POSITIVE_FRACTION: 0.5
  ROI_BOX_HEAD:
    NUM_CONV: 4
    BBOX_REG_LOSS_WEIGHT: 0.4
INPUT:
  MIN_SIZE_TRAIN: [128, 128]
  MIN_SIZE_TEST: 128
SOLVER:
  IMS_PER_BATCH: 4
  MICRO_BATCH: 4
  MAX_ITER: 900
MONITOR:
  PERIOD: 300
  PROBE_SIZE: 4
