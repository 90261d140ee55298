# The architecture of pytorchvideo's i3d_r50, and the 30 views that its published score is for.
VERSION: 2
MODEL:
  META_ARCHITECTURE: Classifier
  PIXEL_MEAN: [114.75, 114.75, 114.75]
  PIXEL_STD: [57.375, 57.375, 57.375]
  BACKBONE:
    NAME: build_i3d_backbone
    FREEZE_AT: 0
  RESNETS:
    NORM: BN
    STRIDE_IN_1X1: False
  I3D:
    STEM_TIME_STRIDE: 1
  CLASSIFIER:
    NUM_CLASSES: 400
    DROPOUT: 0.5
INPUT:
  FORMAT: RGB
  MIN_SIZE_TRAIN: [256, 320]
  MIN_SIZE_TRAIN_SAMPLING: range
  MIN_SIZE_TEST: 256
  CROP_SIZE: 224
  VIDEO:
    NUM_FRAMES: 8
    STRIDE: 8
TEST:
  NUM_CLIPS: 10
  NUM_CROPS: 3
