"""detectron2's box head, mask head and C4 head with our norms."""

import math
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_BOX_HEAD_REGISTRY, ROI_HEADS_REGISTRY, ROI_MASK_HEAD_REGISTRY
from detectron2.modeling.roi_heads import FastRCNNConvFCHead, MaskRCNNConvUpsampleHead, Res5ROIHeads
from detectron2.structures import Boxes
from torch import Tensor, nn

from ..backbones.resnet import build_stage
from ..convs import NormedConv2d, replace_convs
from ..memory_policy import MemoryPolicy
from ..norms import norm_2d, require_divisible

_COCO_CLASSES = 80
_PIECES = 4


@ROI_BOX_HEAD_REGISTRY.register()
class GNConvFCHead(FastRCNNConvFCHead):
    """The paper's 4conv1fc box head, or any other count of convs and fcs."""

    @configurable
    def __init__(
        self,
        input_shape: ShapeSpec,
        *,
        standardize: bool = False,
        memory_policy: MemoryPolicy = MemoryPolicy(),
        **kwargs: Any,
    ) -> None:
        super().__init__(input_shape, **kwargs)
        require_divisible(self, "roi_heads.box_head")
        replace_convs(self, standardize)
        self.memory_policy = memory_policy.suited_to(self)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        return super().from_config(cfg, input_shape) | _conv_options(
            cfg, cfg.MODEL.ROI_BOX_HEAD.NORM
        )

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(self.memory_policy.arrange(x))


@ROI_MASK_HEAD_REGISTRY.register()
class GNMaskHead(MaskRCNNConvUpsampleHead):
    @configurable
    def __init__(
        self,
        input_shape: ShapeSpec,
        *,
        msra_predictor: bool = False,
        standardize: bool = False,
        memory_policy: MemoryPolicy = MemoryPolicy(),
        **kwargs: Any,
    ) -> None:
        super().__init__(input_shape, **kwargs)
        require_divisible(self, "roi_heads.mask_head")
        replace_convs(self, standardize)
        self.memory_policy = memory_policy.suited_to(self)
        if msra_predictor:
            # MSRA's deviation grows as classes get fewer, and training diverges: keep it at COCO's.
            fan_out = max(self.predictor.out_channels, _COCO_CLASSES)
            nn.init.normal_(self.predictor.weight, std=math.sqrt(2 / fan_out))

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        settings = cfg.MODEL.ROI_MASK_HEAD
        options = _conv_options(cfg, settings.NORM) | {"msra_predictor": settings.MSRA_PREDICTOR}
        return super().from_config(cfg, input_shape) | options

    def layers(self, x: Tensor) -> Tensor:
        return super().layers(self.memory_policy.arrange(x))


@ROI_HEADS_REGISTRY.register()
class GNRes5ROIHeads(Res5ROIHeads):
    """The C4 head: res5 runs on each RoI, so GN takes its statistics per RoI."""

    @configurable
    def __init__(self, *, memory_policy: MemoryPolicy = MemoryPolicy(), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.memory_policy = memory_policy.suited_to(self)
        self.in_pieces = memory_policy.suited_to(self.res5).recompute == "all"

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        return super().from_config(cfg, input_shape) | {
            "memory_policy": MemoryPolicy.from_config(cfg)
        }

    def _shared_roi_transform(self, features: list[Tensor], boxes: list[Boxes]) -> Tensor:
        return self.transform(self.pooler(features, boxes))

    def transform(self, pooled: Tensor) -> Tensor:
        pooled = self.memory_policy.arrange(pooled)
        if not (self.in_pieces and self.training):
            return self.res5(pooled)
        # The backward pass then brings back one piece's activations at a time.
        return torch.cat([self.res5(piece) for piece in pooled.chunk(_PIECES)])

    @classmethod
    def _build_res5_block(cls, cfg: CfgNode) -> tuple[nn.Sequential, int]:
        blocks = build_stage(cfg, 5, "roi_heads")
        if isinstance(last := getattr(blocks[-1], "conv3", None), NormedConv2d):
            last.cheap = (
                False  # The backward pass starts here, so forgetting it would not lower the peak.
            )
        return nn.Sequential(*blocks), blocks[-1].out_channels


def _conv_options(cfg: CfgNode, norm: str) -> dict[str, Any]:
    return {
        "conv_norm": norm_2d(cfg, norm),
        "standardize": cfg.MODEL.WEIGHT_STANDARDIZATION,
        "memory_policy": MemoryPolicy.from_config(cfg),
    }
