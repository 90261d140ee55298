"""detectron2's FPN with our norms."""

from typing import Any

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import FPN, Backbone, RetinaNet
from detectron2.modeling.backbone.fpn import LastLevelMaxPool, LastLevelP6P7
from torch import Tensor, nn
from torch.nn import functional as F

from ...ops.extents import at_stride, zero_outside
from ..builders import is_a
from ..convs import NormedConv2d, replace_convs
from ..norms import norm_2d, require_divisible
from .resnet import build_gn_resnet_backbone
from .traits import register_backbone


class GNFPN(FPN):
    """It also takes the extents of the images in a padded batch, as multiples of ``size_divisibility``."""

    def __init__(self, *args: Any, standardize: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        require_divisible(self, "backbone")
        replace_convs(self, standardize)

    def forward(self, x: Tensor, extents: Tensor | None = None) -> dict[str, Tensor]:
        if extents is None:
            return super().forward(x)
        stages, stride = self.bottom_up(x, extents=extents), self.size_divisibility
        levels: list[Tensor] = []
        merged = None
        for name, lateral, output in zip(
            self.in_features[::-1], self.lateral_convs, self.output_convs, strict=True
        ):
            own, above = at_stride(extents, stride), merged
            merged = _within(lateral, stages[name], own)
            if above is not None:
                merged = merged + F.interpolate(above, scale_factor=2.0, mode="nearest")
                merged = merged / 2 if self._fuse_type == "avg" else merged
            levels.insert(0, _within(output, merged, own))
            stride //= 2
        if self.top_block is not None:
            levels += self.top_block(levels[-1])
        return dict(zip(self._out_features, levels, strict=True))


def _within(conv: nn.Module, x: Tensor, extents: Tensor | None) -> Tensor:
    return (
        conv(x, extents=extents)
        if isinstance(conv, NormedConv2d)
        else zero_outside(conv(x), extents)
    )


def build_gn_fpn(cfg: CfgNode, bottom_up: Backbone, p6_p7: bool = False) -> GNFPN:
    """Builds the config's FPN on any backbone. For a RetinaNet that reads p7, it adds the P6 and P7 convs."""
    settings, top = cfg.MODEL.FPN, cfg.MODEL.FPN.IN_FEATURES[-1]
    shape = bottom_up.output_shape()[top]
    top_block = LastLevelMaxPool() if top == "res5" or shape.stride == 32 else None
    if p6_p7 or (is_a(cfg, RetinaNet) and "p7" in cfg.MODEL.RETINANET.IN_FEATURES):
        top_block = LastLevelP6P7(shape.channels, settings.OUT_CHANNELS, top)
    return GNFPN(
        bottom_up=bottom_up,
        in_features=settings.IN_FEATURES,
        out_channels=settings.OUT_CHANNELS,
        norm=norm_2d(cfg, settings.NORM),
        top_block=top_block,
        fuse_type=settings.FUSE_TYPE,
        standardize=cfg.MODEL.WEIGHT_STANDARDIZATION,
    )


@register_backbone()
def build_gn_resnet_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    return build_gn_fpn(
        cfg, build_gn_resnet_backbone(cfg, input_shape, prefix="backbone.bottom_up")
    )


@register_backbone()
def build_gn_retinanet_resnet_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    return build_gn_fpn(
        cfg, build_gn_resnet_backbone(cfg, input_shape, prefix="backbone.bottom_up"), p6_p7=True
    )
