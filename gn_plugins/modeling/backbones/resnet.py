"""detectron2's ResNet with our norms, at any width."""

from typing import Any

from detectron2.config import CfgNode
from detectron2.layers import CNNBlockBase, ShapeSpec
from detectron2.modeling.backbone.resnet import (
    BasicBlock,
    BasicStem,
    BottleneckBlock,
    DeformBottleneckBlock,
    ResNet,
)
from torch import Tensor, nn

from ...errors import InputError
from ...ops.extents import at_stride
from ..convs import adopt_convs, replace_convs
from ..norm_settings import GROUP_NORMS
from ..norms import norm_2d, require_divisible
from .blocks import GNBasicBlock, GNBottleneckBlock, GNStage, GNStem
from .traits import register_backbone

BLOCKS_PER_STAGE = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}


class GNResNet(ResNet):
    """With our blocks, it also takes the extents of the images in a padded batch."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        require_divisible(self, "ResNet")
        replace_convs(
            self, standardize=False
        )  # For blocks that were built by hand or by a Python config.
        self.stages: list[nn.Module] = [GNStage(*getattr(self, name)) for name in self.stage_names]
        for name, stage in zip(self.stage_names, self.stages, strict=True):
            setattr(self, name, stage)

    def forward(self, x: Tensor, extents: Tensor | None = None) -> dict[str, Tensor]:
        if extents is None:
            return super().forward(x)
        outputs, stride = {}, 1
        for name, part in zip(["stem", *self.stage_names], [self.stem, *self.stages], strict=True):
            x, stride = part(x, extents=at_stride(extents, stride)), self._out_feature_strides[name]
            if name in self._out_features:
                outputs[name] = x
        return outputs


@register_backbone()
def build_gn_resnet_backbone(
    cfg: CfgNode, input_shape: ShapeSpec, prefix: str = "backbone"
) -> ResNet:
    settings = cfg.MODEL.RESNETS
    stem_class = GNStem if settings.NORM in GROUP_NORMS else BasicStem
    stem = stem_class(
        input_shape.channels, settings.STEM_OUT_CHANNELS, norm=norm_2d(cfg, settings.NORM)
    )
    require_divisible(stem, f"{prefix}.stem")
    adopt_convs(stem, cfg)
    last = max(
        (number for number in range(2, 6) if f"res{number}" in settings.OUT_FEATURES), default=2
    )
    stages = [build_stage(cfg, number, prefix) for number in range(2, last + 1)]
    return GNResNet(
        stem, stages, out_features=settings.OUT_FEATURES, freeze_at=cfg.MODEL.BACKBONE.FREEZE_AT
    )


def build_stage(cfg: CfgNode, number: int, prefix: str) -> list[CNNBlockBase]:
    """The blocks of res2 to res5. ``prefix`` names their owner in errors."""
    settings = cfg.MODEL.RESNETS
    if settings.DEPTH not in BLOCKS_PER_STAGE:
        raise InputError(
            f"MODEL.RESNETS.DEPTH is {settings.DEPTH}; use one of {list(BLOCKS_PER_STAGE)}."
        )
    index = number - 2
    count = BLOCKS_PER_STAGE[settings.DEPTH][index]
    channels = settings.RES2_OUT_CHANNELS * 2**index
    dilation = settings.RES5_DILATION if number == 5 else 1
    block_class, options = _block_type(settings, index, dilation)
    if block_class is DeformBottleneckBlock and (
        cfg.MODEL.WEIGHT_STANDARDIZATION or settings.NORM == "WN"
    ):
        raise InputError("Deformable convs take neither MODEL.WEIGHT_STANDARDIZATION nor NORM WN.")
    blocks = ResNet.make_stage(
        block_class,
        count,
        stride_per_block=[1 if number == 2 or dilation > 1 else 2] + [1] * (count - 1),
        in_channels=settings.STEM_OUT_CHANNELS if number == 2 else channels // 2,
        out_channels=channels,
        norm=norm_2d(cfg, settings.NORM),
        **options,
    )
    require_divisible(nn.Sequential(*blocks), f"{prefix}.res{number}")
    adopt_convs(nn.Sequential(*blocks), cfg)
    if settings.ZERO_LAST_GAMMA:
        for block in blocks:
            last = block.conv2 if isinstance(block, BasicBlock) else block.conv3
            nn.init.zeros_(last.weight if last.norm is None else last.norm.weight)
    return blocks


def _block_type(settings: CfgNode, index: int, dilation: int) -> tuple[type, dict[str, Any]]:
    deformable, fused = settings.DEFORM_ON_PER_STAGE[index], settings.NORM in GROUP_NORMS
    if settings.DEPTH < 50:
        if deformable or dilation > 1 or settings.NUM_GROUPS > 1:
            raise InputError(
                "MODEL.RESNETS.DEFORM_ON_PER_STAGE, RES5_DILATION and NUM_GROUPS need a DEPTH of 50 or more."
            )
        return GNBasicBlock if fused else BasicBlock, {}
    options = {
        "bottleneck_channels": settings.NUM_GROUPS * settings.WIDTH_PER_GROUP * 2**index,
        "num_groups": settings.NUM_GROUPS,
        "stride_in_1x1": settings.STRIDE_IN_1X1,
        "dilation": dilation,
    }
    if not deformable:
        return GNBottleneckBlock if fused else BottleneckBlock, options
    options.update(
        deform_modulated=settings.DEFORM_MODULATED, deform_num_groups=settings.DEFORM_NUM_GROUPS
    )
    return DeformBottleneckBlock, options
