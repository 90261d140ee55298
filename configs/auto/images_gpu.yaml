# What train starts from for labelled images on a GPU. The sizes and the length then follow the data.
_BASE_: images_cpu.yaml
MODEL:
  WEIGHTS: hf://timm/resnet50_gn.a1h_in1k
  BACKBONE:
    FREEZE_AT: 0
  GN:
    RECOMPUTE: cheap
    CHANNELS_LAST: True
  RESNETS:
    DEPTH: 50
    RES2_OUT_CHANNELS: 256
TEST:
  EVAL_PERIOD: 100
SOLVER:
  OPTIMIZER: AdamW
  BACKBONE_LR_FACTOR: 0.1
  IMS_PER_BATCH: 64
  BASE_LR: 0.001
  CHECKPOINT_PERIOD: 2000
  AMP:
    ENABLED: True
