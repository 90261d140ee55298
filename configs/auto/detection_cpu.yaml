# What train starts from for annotated objects on a CPU: the GPU's recipe with a smaller model and batch.
_BASE_: detection_gpu.yaml
MODEL:
  WEIGHTS: hf://timm/resnet18.tv_in1k
  GN:
    # Small maps need little memory, and under wide layers they are slow in channels_last.
    RECOMPUTE: none
    CHANNELS_LAST: False
  RESNETS:
    DEPTH: 18
    RES2_OUT_CHANNELS: 64
  FPN:
    OUT_CHANNELS: 64
  RPN:
    PRE_NMS_TOPK_TRAIN: 200
    POST_NMS_TOPK_TRAIN: 128
    PRE_NMS_TOPK_TEST: 300
    POST_NMS_TOPK_TEST: 200
  ROI_HEADS:
    BATCH_SIZE_PER_IMAGE: 64
  ROI_BOX_HEAD:
    NUM_CONV: 2
    CONV_DIM: 64
    FC_DIM: 256
    POOLER_SAMPLING_RATIO: 1
  ROI_MASK_HEAD:
    NUM_CONV: 2
    CONV_DIM: 32
    POOLER_SAMPLING_RATIO: 1
TEST:
  EVAL_PERIOD: 250
SOLVER:
  IMS_PER_BATCH: 2
  MICRO_BATCH: 2
  CHECKPOINT_PERIOD: 500
  AMP:
    ENABLED: False
