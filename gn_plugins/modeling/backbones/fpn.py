"""detectron2's FPN with our norms."""

from typing import Any

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import FPN, Backbone, RetinaNet
from detectron2.modeling.backbone.fpn import LastLevelMaxPool, LastLevelP6P7
from torch import Tensor, nn
from torch.nn import functional as F

from ...layers.convs import rebuilt
from ...ops.extents import at_stride, zero_outside
from ..builders import is_a
from ..convs import NormedConv2d, adopt_convs
from ..norms import norm_2d
from .resnet import build_gn_resnet_backbone
from .traits import register_backbone


class GNFPN(FPN):
    """detectron2's ``FPN``, which can also leave out the padding of a batch."""

    def __init__(self, *args: Any, standardize: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        adopt_convs(self, standardize)

    def forward(self, x: Tensor, extents: Tensor | None = None) -> dict[str, Tensor]:
        """Returns each level's map, (N, out_channels, H / stride, W / stride), by its name.

        Args:
            x: Images of shape (N, C, H, W).
            extents: (N, 2), each image's own height and width as multiples of
                ``size_divisibility``. The maps are zero outside them.
        """
        if extents is None:
            return super().forward(x)
        stages = self.bottom_up(x, extents=extents)
        stride = self.size_divisibility
        levels: list[Tensor] = []
        above = None
        for name, lateral_conv, output_conv in zip(
            self.in_features[::-1], self.lateral_convs, self.output_convs, strict=True
        ):
            level_extents = at_stride(extents, stride)
            merged = _conv_within(lateral_conv, stages[name], level_extents)
            if above is not None:
                merged = merged + F.interpolate(above, scale_factor=2.0, mode="nearest")
                if self._fuse_type == "avg":
                    merged = merged / 2
            levels.insert(0, _conv_within(output_conv, merged, level_extents))
            above = merged
            stride //= 2
        if self.top_block is not None:
            levels += self.top_block(levels[-1])
        return dict(zip(self._out_features, levels, strict=True))


def _conv_within(conv: nn.Module, x: Tensor, extents: Tensor | None) -> Tensor:
    if isinstance(conv, NormedConv2d):
        return conv(x, extents=extents)
    return zero_outside(conv(x), extents)


def build_gn_fpn(cfg: CfgNode, bottom_up: Backbone, p6_p7: bool = False) -> GNFPN:
    """Builds the FPN of ``MODEL.FPN`` on any backbone.

    Args:
        cfg: The config.
        bottom_up: A backbone whose outputs include ``MODEL.FPN.IN_FEATURES``.
        p6_p7: Adds RetinaNet's P6 and P7 convs. A RetinaNet that reads p7 gets them anyway.
    """
    settings = cfg.MODEL.FPN
    top = cfg.MODEL.FPN.IN_FEATURES[-1]
    shape = bottom_up.output_shape()[top]
    top_block = None
    if p6_p7 or (is_a(cfg, RetinaNet) and "p7" in cfg.MODEL.RETINANET.IN_FEATURES):
        top_block = LastLevelP6P7(shape.channels, settings.OUT_CHANNELS, top)
        for name, conv in top_block.named_children():  # They meet the narrowest maps.
            setattr(top_block, name, rebuilt(conv, NormedConv2d))
    elif top == "res5" or shape.stride == 32:
        top_block = LastLevelMaxPool()
    return GNFPN(
        bottom_up=bottom_up,
        in_features=settings.IN_FEATURES,
        out_channels=settings.OUT_CHANNELS,
        norm=norm_2d(cfg, settings.NORM, "the FPN"),
        top_block=top_block,
        fuse_type=settings.FUSE_TYPE,
        standardize=cfg.MODEL.WEIGHT_STANDARDIZATION,
    )


@register_backbone()
def build_gn_resnet_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    """detectron2's ``build_resnet_fpn_backbone`` with our norms."""
    return build_gn_fpn(cfg, build_gn_resnet_backbone(cfg, input_shape))


@register_backbone()
def build_gn_retinanet_resnet_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    """detectron2's ``build_retinanet_resnet_fpn_backbone`` with our norms."""
    return build_gn_fpn(cfg, build_gn_resnet_backbone(cfg, input_shape), p6_p7=True)
