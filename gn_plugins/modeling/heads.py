"""detectron2's heads with our norms, and the hooks that our R-CNNs put on any RoI heads."""

import math
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import Conv2d, ShapeSpec, get_norm
from detectron2.modeling import (
    ROI_BOX_HEAD_REGISTRY,
    ROI_HEADS_REGISTRY,
    ROI_KEYPOINT_HEAD_REGISTRY,
    ROI_MASK_HEAD_REGISTRY,
    SEM_SEG_HEADS_REGISTRY,
    GeneralizedRCNN,
)
from detectron2.modeling.meta_arch.semantic_seg import SemSegFPNHead
from detectron2.modeling.roi_heads import (
    FastRCNNConvFCHead,
    KRCNNConvDeconvUpsampleHead,
    MaskRCNNConvUpsampleHead,
    Res5ROIHeads,
)
from detectron2.structures import Boxes
from torch import Tensor, nn

from ..errors import InputError
from ..ops.masked import stats_dtype
from .backbones.resnet import build_stage
from .convs import NormedConv2d, adopt_convs
from .memory_policy import MemoryPolicy
from .norm_table import NormFactory
from .norms import norm_2d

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
        adopt_convs(self, standardize)
        self.memory_policy = memory_policy.suited_to(self)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        options = _conv_options(cfg, cfg.MODEL.ROI_BOX_HEAD.NORM, "the box head")
        return super().from_config(cfg, input_shape) | options

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(self.memory_policy.arrange(x))


@ROI_MASK_HEAD_REGISTRY.register()
class GNMaskHead(MaskRCNNConvUpsampleHead):
    """Mask R-CNN's head. ``msra_predictor`` initialises its last conv as Detectron did."""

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
        adopt_convs(self, standardize)
        self.memory_policy = memory_policy.suited_to(self)
        if msra_predictor:
            # With few classes MSRA's deviation is so large that training diverges: keep COCO's.
            fan_out = max(self.predictor.out_channels, _COCO_CLASSES)
            nn.init.normal_(self.predictor.weight, std=math.sqrt(2 / fan_out))

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        settings = cfg.MODEL.ROI_MASK_HEAD
        options = _conv_options(cfg, settings.NORM, "the mask head")
        options["msra_predictor"] = settings.MSRA_PREDICTOR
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
        """Runs res5 on pooled features of shape (RoIs, C, size, size)."""
        pooled = self.memory_policy.arrange(pooled)
        if not (self.in_pieces and self.training):
            return self.res5(pooled)
        # The backward pass then brings back one piece's activations at a time.
        return torch.cat([self.res5(piece) for piece in pooled.chunk(_PIECES)])

    @classmethod
    def _build_res5_block(cls, cfg: CfgNode) -> tuple[nn.Sequential, int]:
        blocks = build_stage(cfg, 5)
        last = getattr(blocks[-1], "conv3", None)
        if isinstance(last, NormedConv2d):
            # The backward pass starts here, so forgetting this output would not lower the peak.
            last.cheap = False
        return nn.Sequential(*blocks), blocks[-1].out_channels


def _conv_options(cfg: CfgNode, norm: str, part: str) -> dict[str, Any]:
    return {
        "conv_norm": norm_2d(cfg, norm, part),
        "standardize": cfg.MODEL.WEIGHT_STANDARDIZATION,
        "memory_policy": MemoryPolicy.from_config(cfg),
    }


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
class GNSemSegFPNHead(SemSegFPNHead):
    """The semantic head of Panoptic FPN."""

    @configurable
    def __init__(
        self, input_shape: dict[str, ShapeSpec], *, standardize: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(input_shape, **kwargs)
        adopt_convs(self, standardize)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        return super().from_config(cfg, input_shape) | {
            "norm": norm_2d(cfg, cfg.MODEL.SEM_SEG_HEAD.NORM, "the semantic head"),
            "standardize": cfg.MODEL.WEIGHT_STANDARDIZATION,
        }

    def losses(self, predictions: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """detectron2's loss, but 0 in place of NaN if no pixel is labelled."""
        unlabelled = (targets == self.ignore_value).all()
        losses = super().losses(predictions, targets.masked_fill(unlabelled, 0))
        return {name: loss * ~unlabelled for name, loss in losses.items()}


def pool_in_full_precision(model: GeneralizedRCNN) -> None:
    """Makes the RoI heads of ``model`` pool from features in at least fp32.

    RoIAlign casts the boxes to the features' dtype, and bf16 would move them by up to 4 pixels.
    """
    model.roi_heads.register_forward_pre_hook(_features_for_pooling)


def _features_for_pooling(_: nn.Module, args: tuple) -> tuple:
    if len(args) < 2:
        return args
    # Contiguous here, or each pooler would make its own copy.
    features = {
        name: level.to(stats_dtype(level), memory_format=torch.contiguous_format)
        for name, level in args[1].items()
    }
    return args[0], features, *args[2:]


def skip_unmasked_objects(model: GeneralizedRCNN) -> None:
    """Keeps objects whose ``gt_has_mask`` is false out of the mask loss of ``model``."""
    if getattr(model.roi_heads, "mask_on", False):
        model.roi_heads.mask_head.register_forward_pre_hook(_drop_unmasked)


def _drop_unmasked(_: nn.Module, args: tuple) -> tuple:
    if len(args) != 2 or not any(rois.has("gt_has_mask") for rois in args[1]):
        return args
    features, images = args
    if not isinstance(features, Tensor):
        raise InputError("This mask head pools its own features, so every object needs a mask.")
    keep = []
    for rois in images:
        if rois.has("gt_has_mask"):
            keep.append(rois.gt_has_mask)
        else:
            keep.append(features.new_ones(len(rois), dtype=torch.bool))
    return features[torch.cat(keep)], [rois[kept] for rois, kept in zip(images, keep, strict=True)]


# The batched heads do the work of these themselves.
OUR_HOOKS = {_features_for_pooling, _drop_unmasked}
