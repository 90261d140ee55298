"""A user's own code, after PointRend: config keys, a mask head, RoI heads, a model and data."""

import json
import os

import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import load_coco_json
from detectron2.modeling import (
    META_ARCH_REGISTRY,
    ROI_HEADS_REGISTRY,
    ROI_MASK_HEAD_REGISTRY,
    GeneralizedRCNN,
    StandardROIHeads,
)
from detectron2.modeling.roi_heads.mask_head import mask_rcnn_inference, mask_rcnn_loss
from torch import nn
from torch.nn import functional as F

import gn_plugins


@gn_plugins.register_config
def add_point_keys(cfg):
    cfg.MODEL.POINT_HEAD = CfgNode({"NUM_CLASSES": 80, "POINTS": 20})


@ROI_MASK_HEAD_REGISTRY.register()
class PointMaskHead(nn.Module):
    """Predicts a coarse mask, and again at its least certain points."""

    def __init__(self, cfg, input_shape):
        super().__init__()
        classes, self.points = cfg.MODEL.POINT_HEAD.NUM_CLASSES, cfg.MODEL.POINT_HEAD.POINTS
        self.coarse, self.fine = (nn.Conv2d(input_shape.channels, classes, 1) for _ in range(2))

    def forward(self, x, instances):
        coarse = F.interpolate(self.coarse(F.avg_pool2d(x, 2)), scale_factor=2.0)
        limit = coarse.abs().flatten(2).kthvalue(self.points).values[..., None, None]
        logits = torch.where(coarse.abs() <= limit, self.fine(x), coarse)
        if self.training:
            return {
                "loss_mask": mask_rcnn_loss(coarse, instances),
                "loss_mask_point": mask_rcnn_loss(logits, instances),
            }
        mask_rcnn_inference(logits, instances)
        return instances


@ROI_HEADS_REGISTRY.register()
class PointROIHeads(StandardROIHeads):
    pass


@META_ARCH_REGISTRY.register()
class PointRCNN(GeneralizedRCNN):
    pass


if path := os.environ.get("POINT_DATA"):
    DatasetCatalog.register("points", lambda: load_coco_json(path, os.path.dirname(path), "points"))  # noqa: PTH120
    with open(path) as file:  # noqa: PTH123
        MetadataCatalog.get("points").thing_classes = [
            own["name"] for own in json.load(file)["categories"]
        ]
