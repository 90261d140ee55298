"""How a detector takes images of different sizes: MODEL.GN.BATCHING and MODEL.GN.COMPILE."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from detectron2.config import CfgNode
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from detectron2.modeling import GeneralizedRCNN
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.backbone.fpn import LastLevelMaxPool
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.proposal_generator import RPN, StandardRPNHead
from detectron2.modeling.roi_heads import (
    FastRCNNConvFCHead,
    FastRCNNOutputLayers,
    MaskRCNNConvUpsampleHead,
    Res5ROIHeads,
    StandardROIHeads,
)
from torch import Tensor, nn

from ..errors import InputError
from ..layers import GroupNorm
from .backbones.fpn import GNFPN
from .backbones.resnet import GNBasicBlock, GNBottleneckBlock, GNResNet, GNStage, GNStem
from .batched.rpn import BOX_LOSSES
from .convs import NormedConv2d
from .heads import OUR_HOOKS, GNConvFCHead, GNMaskHead, GNRes5ROIHeads

BATCHING_MODES = ("auto", "together", "apart")
# cuDNN plans each new shape afresh, so on a GPU sizes are rounded up to this.
_SIZE_STEP = 32

# Parts are known by their exact types, since a subclass may do anything.
_FOLLOW_EXTENTS = {
    GNResNet,
    GNStem,
    GNStage,
    GNBasicBlock,
    GNBottleneckBlock,
    NormedConv2d,
    GroupNorm,
    GNFPN,
    Conv2d,
    FrozenBatchNorm2d,
    LastLevelMaxPool,
}
KNOWN_ROI_HEADS = (StandardROIHeads, Res5ROIHeads, GNRes5ROIHeads)
_KNOWN_HEAD_PARTS = {
    "rpn_head": (StandardRPNHead,),
    "anchor_generator": (DefaultAnchorGenerator,),
    "box_head": (FastRCNNConvFCHead, GNConvFCHead),
    "res5": (nn.Sequential,),
    "box_predictor": (FastRCNNOutputLayers,),
    "mask_head": (MaskRCNNConvUpsampleHead, GNMaskHead),
    "pooler": (ROIPooler,),
    "box_pooler": (ROIPooler,),
    "mask_pooler": (ROIPooler,),
}
_UNSUPPORTED_OPTIONS = ("train_on_pred_boxes", "use_fed_loss", "use_sigmoid_ce")


@dataclass(frozen=True)
class Batching:
    mode: str = "auto"
    # If the backbone is compiled for training: the lengths that heights and widths are padded to.
    fixed_sides: tuple[int, ...] = ()

    @classmethod
    def from_config(cls, cfg: CfgNode) -> "Batching":
        settings = cfg.MODEL.GN
        if settings.BATCHING not in BATCHING_MODES:
            raise InputError(
                f"MODEL.GN.BATCHING is {settings.BATCHING!r}; "
                f"use one of {', '.join(BATCHING_MODES)}."
            )
        if not settings.COMPILE:
            return cls(settings.BATCHING)
        if settings.BATCHING == "apart":
            raise InputError(
                "MODEL.GN.COMPILE pads images to one size. Set MODEL.GN.BATCHING together."
            )
        short = max(cfg.INPUT.MIN_SIZE_TRAIN)
        sides = (min(side, cfg.INPUT.MAX_SIZE_TRAIN) for side in (short, 2 * short))
        return cls("together", tuple(round_up(side, _SIZE_STEP) for side in sides))

    def is_together(self, device: torch.device) -> bool:
        """Whether images of different sizes run as one padded batch on this device."""
        return self.mode == "together" or (self.mode == "auto" and device.type != "cpu")

    def padded_size(self, images: Tensor, training: bool) -> tuple[tuple[int, ...], bool]:
        """Returns the size to pad ``images`` (N, C, H, W) to, and whether it is a fixed one."""
        size = images.shape[2:]
        if training and max(size) <= max(self.fixed_sides, default=0):
            sides = sorted(self.fixed_sides)
            return tuple(sides[bisect_left(sides, side)] for side in size), True
        if images.is_cpu:
            return tuple(size), False
        return tuple(round_up(side, _SIZE_STEP) for side in size), False


def round_up(length: int, multiple: int) -> int:
    return math.ceil(length / multiple) * multiple


def follows_extents(backbone: nn.Module) -> bool:
    """Whether ``backbone(images, extents=...)`` gives each image the features that it has alone."""
    return {type(module) for module in backbone.modules()} <= _FOLLOW_EXTENTS


def has_known_heads(model: GeneralizedRCNN) -> bool:
    """Whether the ``batched`` package does all that the ``forward`` of the model's heads would."""
    rpn = model.proposal_generator
    heads = model.roi_heads
    if type(rpn) is not RPN or type(heads) not in KNOWN_ROI_HEADS:
        return False
    # Their forward is not called, so a hook on one would be missed.
    bypassed = [rpn, heads]
    for name, part in (*rpn.named_children(), *heads.named_children()):
        if type(part) not in _KNOWN_HEAD_PARTS.get(name, ()):
            return False
        if "pooler" in name or "mask" in name:
            bypassed.append(part)
    for part in bypassed:
        if {*part._forward_pre_hooks.values(), *part._forward_hooks.values()} - OUR_HOOKS:
            return False
    settings = vars(heads) | vars(heads.box_predictor)
    return (
        isinstance(rpn.rpn_head.conv, nn.Conv2d)  # A second 3x3 conv would see the padding.
        and type(rpn.anchor_matcher) is type(heads.proposal_matcher) is Matcher
        and {rpn.box_reg_loss_type, settings["box_reg_loss_type"]} <= BOX_LOSSES
        and settings.get("mask_pooler", True) is not None
        and not any(map(settings.get, _UNSUPPORTED_OPTIONS))
    )


def _run(backbone: nn.Module, images: Tensor, extents: Tensor) -> dict[str, Tensor]:
    return backbone(images, extents=extents)


@cache
def compiled_backbone() -> Callable[[nn.Module, Tensor, Tensor], dict[str, Tensor]]:
    """Returns ``_run`` compiled. Kept outside the model, so that the model can be pickled."""
    return torch.compile(_run, dynamic=False)
