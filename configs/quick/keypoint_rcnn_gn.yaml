# A slim Keypoint R-CNN, to train from scratch. The keypoints come from the data.
_BASE_: mask_rcnn_gn.yaml
MODEL:
  MASK_ON: False
  KEYPOINT_ON: True
  ROI_KEYPOINT_HEAD:
    NAME: GNKeypointHead
    NORM: GN
    CONV_DIMS: [32, 32, 32, 32]
    POOLER_SAMPLING_RATIO: 1
