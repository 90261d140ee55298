# What train starts from for annotated objects on a GPU: the paper's R50-FPN, trained to learn quickly.
# The sizes, anchors and length then follow the data.
_BASE_: ../coco/base_fpn.yaml
MODEL:
  WEIGHTS: hf://timm/resnet50_gn.a1h_in1k
  PIXEL_STD: [57.375, 57.12, 58.395]
  ROI_HEADS:
    POSITIVE_FRACTION: 0.375
    JITTERED_BOXES: 4
    IOU_SCORES: True
    SCORE_THRESH_TEST: 0.01
  ROI_BOX_HEAD:
    CLS_AGNOSTIC_BBOX_REG: True
    BBOX_REG_LOSS_TYPE: giou
    BBOX_REG_LOSS_WEIGHT: 10.0
  ROI_MASK_HEAD:
    CLS_AGNOSTIC_MASK: True
DATALOADER:
  FILTER_EMPTY_ANNOTATIONS: False
TEST:
  KEEP_BEST: True
  EVAL_PERIOD: 125
SOLVER:
  OPTIMIZER: Muon
  IMS_PER_BATCH: 8
  BASE_LR: 0.002
  BACKBONE_LR_FACTOR: 0.2
  WEIGHT_DECAY: 0.05
  WEIGHT_DECAY_BIAS: 0.0
  LR_SCHEDULER_NAME: WarmupCosineLR
  STEPS: []
  WARMUP_ITERS: 50
  MAX_ITER: 1000
  CHECKPOINT_PERIOD: 2000
  KEEP_CHECKPOINTS: 0
  AMP:
    ENABLED: True
