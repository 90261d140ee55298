# A slim Cascade Mask R-CNN, to train from scratch.
_BASE_: mask_rcnn_gn.yaml
MODEL:
  ROI_HEADS:
    NAME: CascadeROIHeads
