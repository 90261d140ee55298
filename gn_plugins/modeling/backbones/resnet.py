"""detectron2's ResNet with our norms, at any width.

Its blocks do each residual and ReLU inside GN. Every ``forward`` here also takes ``extents``:
integers (N, 2), each image's own height and width within the padded input (N, C, H, W). The input
must be zero outside them, and so is the output.
"""

from typing import Any

import torch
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
from torch.nn import functional as F

from ...errors import InputError
from ...ops.extents import at_stride, zero_outside
from ..convs import adopt_convs
from ..norm_table import GROUP_NORMS
from ..norms import norm_2d
from .traits import register_backbone

BLOCKS_PER_STAGE = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}


class GNStem(BasicStem):
    def forward(self, x: Tensor, extents: Tensor | None = None) -> Tensor:
        x = self.conv1(x, relu=True, extents=at_stride(extents, 2))
        x = _max_pool(x)
        # After the ReLU, the zeros outside cannot win the pooling, but it reaches over the edge.
        return zero_outside(x, at_stride(extents, 4))


def _max_pool(x: Tensor) -> Tensor:
    """The stem's pooling of maps that have no value below 0."""
    if not x.is_cpu or x.requires_grad or torch.jit.is_tracing():
        return F.max_pool2d(x, kernel_size=3, stride=2, padding=1)
    # torch's CPU kernel also finds indices, and takes seven times as long.
    x = F.pad(x, (1, 1, 1, 1))
    x = x[:, :, :-2:2].maximum(x[:, :, 1:-1:2]).maximum(x[:, :, 2::2])
    return x[..., :-2:2].maximum(x[..., 1:-1:2]).maximum(x[..., 2::2])


class GNBasicBlock(BasicBlock):
    def forward(self, x: Tensor, extents: Tensor | None = None) -> Tensor:
        extents = at_stride(extents, self.stride)
        out = self.conv1(x, relu=True, extents=extents)
        if self.shortcut is not None:
            x = self.shortcut(x, extents=extents)
        return self.conv2(out, x, relu=True, extents=extents)


class GNBottleneckBlock(BottleneckBlock):
    def forward(self, x: Tensor, extents: Tensor | None = None) -> Tensor:
        out_extents = at_stride(extents, self.stride)
        first = self.conv1
        if first.stride[0] != 1:
            extents = out_extents
        out = first(x, relu=True, extents=extents)
        out = self.conv2(out, relu=True, extents=out_extents)
        if self.shortcut is not None:
            x = self.shortcut(x, extents=out_extents)
        return self.conv3(out, x, relu=True, extents=out_extents)


class GNStage(nn.Sequential):
    def forward(self, input: Tensor, extents: Tensor | None = None) -> Tensor:
        if extents is None:
            return super().forward(input)
        block: CNNBlockBase
        for block in self:
            input = block(input, extents=extents)
            extents = at_stride(extents, block.stride)
        return input


class GNResNet(ResNet):
    """detectron2's ``ResNet``. With our blocks, it also takes ``extents``."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # For blocks that were built in code or by a Python config.
        adopt_convs(self, standardize=False)
        self.stages: list[nn.Module] = [GNStage(*getattr(self, name)) for name in self.stage_names]
        for name, stage in zip(self.stage_names, self.stages, strict=True):
            setattr(self, name, stage)

    def forward(self, x: Tensor, extents: Tensor | None = None) -> dict[str, Tensor]:
        if extents is None:
            return super().forward(x)
        outputs = {}
        stride = 1
        for name, part in zip(["stem", *self.stage_names], [self.stem, *self.stages], strict=True):
            x = part(x, extents=at_stride(extents, stride))
            stride = self._out_feature_strides[name]
            if name in self._out_features:
                outputs[name] = x
        return outputs


@register_backbone()
def build_gn_resnet_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> ResNet:
    """Builds the ResNet of ``MODEL.RESNETS``."""
    settings = cfg.MODEL.RESNETS
    norm = norm_2d(cfg, settings.NORM, "the stem")
    stem = GNStem(input_shape.channels, settings.STEM_OUT_CHANNELS, norm=norm)
    adopt_convs(stem, cfg.MODEL.WEIGHT_STANDARDIZATION)
    last = max(
        (number for number in range(2, 6) if f"res{number}" in settings.OUT_FEATURES), default=2
    )
    stages = [build_stage(cfg, number) for number in range(2, last + 1)]
    return GNResNet(
        stem, stages, out_features=settings.OUT_FEATURES, freeze_at=cfg.MODEL.BACKBONE.FREEZE_AT
    )


def build_stage(cfg: CfgNode, number: int) -> list[CNNBlockBase]:
    """Builds the blocks of the config's ResNet's stage ``number``, which is 2 to 5."""
    settings = cfg.MODEL.RESNETS
    if settings.DEPTH not in BLOCKS_PER_STAGE:
        raise InputError(
            f"MODEL.RESNETS.DEPTH is {settings.DEPTH}; use one of {list(BLOCKS_PER_STAGE)}."
        )
    index = number - 2
    channels = settings.RES2_OUT_CHANNELS * 2**index
    dilation = settings.RES5_DILATION if number == 5 else 1
    block_class, options = _block_type(settings, index, dilation)
    strides = [1] * BLOCKS_PER_STAGE[settings.DEPTH][index]
    if number > 2 and dilation <= 1:
        strides[0] = 2
    blocks = ResNet.make_stage(
        block_class,
        len(strides),
        stride_per_block=strides,
        in_channels=settings.STEM_OUT_CHANNELS if number == 2 else channels // 2,
        out_channels=channels,
        norm=norm_2d(cfg, settings.NORM, f"res{number}"),
        **options,
    )
    adopt_convs(nn.Sequential(*blocks), cfg.MODEL.WEIGHT_STANDARDIZATION)
    if settings.ZERO_LAST_GAMMA:
        for block in blocks:
            last = block.conv2 if isinstance(block, BasicBlock) else block.conv3
            nn.init.zeros_(last.weight if last.norm is None else last.norm.weight)
    return blocks


def _block_type(settings: CfgNode, index: int, dilation: int) -> tuple[type, dict[str, Any]]:
    deformable = settings.DEFORM_ON_PER_STAGE[index]
    fused = settings.NORM in GROUP_NORMS
    if settings.DEPTH < 50:
        if deformable or dilation > 1 or settings.NUM_GROUPS > 1:
            raise InputError(
                "MODEL.RESNETS.DEFORM_ON_PER_STAGE, RES5_DILATION and NUM_GROUPS need a DEPTH "
                "of 50 or more."
            )
        if fused:
            return GNBasicBlock, {}
        return BasicBlock, {}
    options = {
        "bottleneck_channels": settings.NUM_GROUPS * settings.WIDTH_PER_GROUP * 2**index,
        "num_groups": settings.NUM_GROUPS,
        "stride_in_1x1": settings.STRIDE_IN_1X1,
        "dilation": dilation,
    }
    if deformable:
        options["deform_modulated"] = settings.DEFORM_MODULATED
        options["deform_num_groups"] = settings.DEFORM_NUM_GROUPS
        return DeformBottleneckBlock, options
    if fused:
        return GNBottleneckBlock, options
    return BottleneckBlock, options
