# detectron2's longest GN recipe from scratch.
_BASE_: d2_scratch_mask_rcnn_R_50_FPN_gn_3x.yaml
MODEL:
  PIXEL_STD: [57.375, 57.12, 58.395]
SOLVER:
  IMS_PER_BATCH: 64
  BASE_LR: 0.08
  STEPS: [187500, 197500]
  MAX_ITER: 202500
TEST:
  EVAL_PERIOD: 2500
