"""detectron2's FPN with our norms."""

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN
from detectron2.modeling.backbone.fpn import LastLevelMaxPool
from torch import Tensor, nn
from torch.nn import functional as F

from ..ops.extents import at_stride, zero_outside
from .convs import NormedConv2d, adopt_convs
from .norms import norm_2d, require_divisible
from .resnet import build_gn_resnet_backbone


class GNFPN(FPN):
    """It also takes the extents of the images in a padded batch, as multiples of ``size_divisibility``."""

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
    return conv(x, extents=extents) if isinstance(conv, NormedConv2d) else zero_outside(conv(x), extents)


@BACKBONE_REGISTRY.register()
def build_gn_resnet_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    settings = cfg.MODEL.FPN
    backbone = GNFPN(
        bottom_up=build_gn_resnet_backbone(cfg, input_shape, prefix="backbone.bottom_up"),
        in_features=settings.IN_FEATURES,
        out_channels=settings.OUT_CHANNELS,
        norm=norm_2d(cfg, settings.NORM),
        top_block=LastLevelMaxPool() if "res5" in settings.IN_FEATURES else None,
        fuse_type=settings.FUSE_TYPE,
    )
    require_divisible(backbone, "backbone")
    adopt_convs(backbone, cfg)
    return backbone
