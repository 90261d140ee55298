"""detectron2's heads with our norms."""

import math
from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.layers import Conv2d, ShapeSpec, get_norm
from detectron2.modeling import (
    ROI_BOX_HEAD_REGISTRY,
    ROI_KEYPOINT_HEAD_REGISTRY,
    ROI_MASK_HEAD_REGISTRY,
    SEM_SEG_HEADS_REGISTRY,
)
from detectron2.modeling.meta_arch.semantic_seg import SemSegFPNHead
from detectron2.modeling.roi_heads import (
    FastRCNNConvFCHead,
    KRCNNConvDeconvUpsampleHead,
    MaskRCNNConvUpsampleHead,
)
from torch import Tensor, nn

from .convs import adopt_convs
from .memory_policy import MemoryPolicy
from .norm_table import NormFactory
from .norms import norm_2d

_COCO_CLASSES = 80


class _Normed:
    """A mixin for a head of detectron2's convs, which then do their norm and ReLU as ours do."""

    @configurable
    def __init__(
        self: Any,
        input_shape: Any,
        *,
        standardize: bool = False,
        memory_policy: MemoryPolicy = MemoryPolicy(),
        **kwargs: Any,
    ) -> None:
        super().__init__(input_shape, **kwargs)  # type: ignore[call-arg]
        adopt_convs(self, standardize)
        self.memory_policy = memory_policy.suited_to(self)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: Any) -> dict[str, Any]:
        return super().from_config(cfg, input_shape) | {  # type: ignore[misc]
            "standardize": cfg.MODEL.WEIGHT_STANDARDIZATION,
            "memory_policy": MemoryPolicy.from_config(cfg),
        }


@ROI_BOX_HEAD_REGISTRY.register()
class GNConvFCHead(_Normed, FastRCNNConvFCHead):
    """The paper's 4conv1fc box head, or any other count of convs and fcs."""

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        norm = norm_2d(cfg, cfg.MODEL.ROI_BOX_HEAD.NORM, "the box head")
        return super().from_config(cfg, input_shape) | {"conv_norm": norm}

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(self.memory_policy.arrange(x))


@ROI_MASK_HEAD_REGISTRY.register()
class GNMaskHead(_Normed, MaskRCNNConvUpsampleHead):
    """Mask R-CNN's head. ``msra_predictor`` initialises its last conv as Detectron did."""

    @configurable
    def __init__(
        self, input_shape: ShapeSpec, *, msra_predictor: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(input_shape, **kwargs)
        if msra_predictor:
            # With few classes MSRA's deviation is so large that training diverges: keep COCO's.
            fan_out = max(self.predictor.out_channels, _COCO_CLASSES)
            nn.init.normal_(self.predictor.weight, std=math.sqrt(2 / fan_out))

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        settings = cfg.MODEL.ROI_MASK_HEAD
        return super().from_config(cfg, input_shape) | {
            "conv_norm": norm_2d(cfg, settings.NORM, "the mask head"),
            "msra_predictor": settings.MSRA_PREDICTOR,
        }

    def layers(self, x: Tensor) -> Tensor:
        return super().layers(self.memory_policy.arrange(x))


@ROI_KEYPOINT_HEAD_REGISTRY.register()
class GNKeypointHead(KRCNNConvDeconvUpsampleHead):
    """Keypoint R-CNN's head with ``conv_norm`` after each conv. detectron2's has no norm."""

    @configurable
    def __init__(
        self,
        input_shape: ShapeSpec,
        *,
        conv_norm: NormFactory | str = "",
        standardize: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(input_shape, **kwargs)
        for conv in self.children():
            if conv_norm and isinstance(conv, Conv2d):
                conv.norm = get_norm(conv_norm, conv.out_channels)
                conv.bias = None
        adopt_convs(self, standardize)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        return super().from_config(cfg, input_shape) | {
            "conv_norm": norm_2d(cfg, cfg.MODEL.ROI_KEYPOINT_HEAD.NORM, "the keypoint head"),
            "standardize": cfg.MODEL.WEIGHT_STANDARDIZATION,
        }


@SEM_SEG_HEADS_REGISTRY.register()
class GNSemSegFPNHead(_Normed, SemSegFPNHead):
    """The semantic head of Panoptic FPN."""

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        norm = norm_2d(cfg, cfg.MODEL.SEM_SEG_HEAD.NORM, "the semantic head")
        return super().from_config(cfg, input_shape) | {"norm": norm}

    def losses(self, predictions: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """detectron2's loss, but 0 in place of NaN if no pixel is labelled."""
        unlabelled = (targets == self.ignore_value).all()
        losses = super().losses(predictions, targets.masked_fill(unlabelled, 0))
        return {name: loss * ~unlabelled for name, loss in losses.items()}
