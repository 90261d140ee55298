"""detectron2's box head, mask head and C4 head with our norms."""

import math
from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_BOX_HEAD_REGISTRY, ROI_HEADS_REGISTRY, ROI_MASK_HEAD_REGISTRY
from detectron2.modeling.roi_heads import FastRCNNConvFCHead, MaskRCNNConvUpsampleHead, Res5ROIHeads
from torch import nn

from .norms import norm_2d, require_divisible
from .resnet import build_stage

_COCO_CLASSES = 80


@ROI_BOX_HEAD_REGISTRY.register()
class GNConvFCHead(FastRCNNConvFCHead):
    """The paper's 4conv1fc box head, or any other count of convs and fcs."""

    @configurable
    def __init__(self, input_shape: ShapeSpec, **kwargs: Any) -> None:
        super().__init__(input_shape, **kwargs)
        require_divisible(self, "roi_heads.box_head")

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        return super().from_config(cfg, input_shape) | {
            "conv_norm": norm_2d(cfg, cfg.MODEL.ROI_BOX_HEAD.NORM)
        }


@ROI_MASK_HEAD_REGISTRY.register()
class GNMaskHead(MaskRCNNConvUpsampleHead):
    @configurable
    def __init__(self, input_shape: ShapeSpec, *, msra_predictor: bool = False, **kwargs: Any) -> None:
        super().__init__(input_shape, **kwargs)
        require_divisible(self, "roi_heads.mask_head")
        if msra_predictor:
            # MSRA's deviation grows as classes get fewer, and training diverges: keep it at COCO's.
            fan_out = max(self.predictor.out_channels, _COCO_CLASSES)
            nn.init.normal_(self.predictor.weight, std=math.sqrt(2 / fan_out))

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        settings = cfg.MODEL.ROI_MASK_HEAD
        return super().from_config(cfg, input_shape) | {
            "conv_norm": norm_2d(cfg, settings.NORM),
            "msra_predictor": settings.MSRA_PREDICTOR,
        }


@ROI_HEADS_REGISTRY.register()
class GNRes5ROIHeads(Res5ROIHeads):
    """The C4 head: res5 runs on each RoI, so GN takes its statistics per RoI."""

    @classmethod
    def _build_res5_block(cls, cfg: CfgNode) -> tuple[nn.Sequential, int]:
        blocks = build_stage(cfg, 5, "roi_heads")
        return nn.Sequential(*blocks), blocks[-1].out_channels
