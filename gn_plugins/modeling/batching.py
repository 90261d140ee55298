"""How a detector takes images of different sizes: MODEL.GN.BATCHING and MODEL.GN.COMPILE."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from detectron2.config import CfgNode
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from detectron2.modeling.backbone.fpn import LastLevelMaxPool
from torch import Tensor, nn

from ..errors import InputError, require_one_of
from ..layers import GroupNorm
from .backbones.fpn import GNFPN
from .backbones.resnet import GNBasicBlock, GNBottleneckBlock, GNResNet, GNStage, GNStem
from .convs import NormedConv2d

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


@dataclass(frozen=True)
class Batching:
    mode: str = "auto"
    # If the backbone is compiled for training: the lengths that heights and widths are padded to.
    fixed_sides: tuple[int, ...] = ()

    @classmethod
    def from_config(cls, cfg: CfgNode) -> "Batching":
        settings = cfg.MODEL.GN
        require_one_of("MODEL.GN.BATCHING", settings.BATCHING, BATCHING_MODES)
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


def _run(backbone: nn.Module, images: Tensor, extents: Tensor) -> dict[str, Tensor]:
    return backbone(images, extents=extents)


@cache
def compiled_backbone() -> Callable[[nn.Module, Tensor, Tensor], dict[str, Tensor]]:
    """Returns ``_run`` compiled. Kept outside the model, so that the model can be pickled."""
    return torch.compile(_run, dynamic=False)
