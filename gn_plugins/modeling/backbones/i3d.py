"""The ResNet I3D of the GN and Non-local papers, built with pytorchvideo."""

from functools import partial
from typing import Any

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import Backbone
from pytorchvideo.models.resnet import (
    BottleneckBlock,
    ResBlock,
    ResStage,
    create_bottleneck_block,
    create_resnet,
)
from pytorchvideo.models.stem import ResNetBasicStem, create_res_basic_stem
from torch import Tensor, nn

from ...errors import InputError
from ..convs import RepeatableConv3d, add_bias, children_within, rebuilt
from ..norm_table import GROUP_NORMS, WIDE_GN
from ..norms import has_batch_statistics, norm_3d
from .traits import register_backbone

_TEMPORAL = (3, 1, 1)
_POINTWISE = (1, 1, 1)
# What sets the two networks apart. The kernels are those of each stage's first convs, in turn.
_I3D = {
    "stem_conv_kernel_size": (5, 7, 7),
    "stage1_pool": nn.MaxPool3d,
    "stage_conv_a_kernel_size": (
        _TEMPORAL,
        [_TEMPORAL, _POINTWISE],
        [_TEMPORAL, _POINTWISE],
        [_POINTWISE, _TEMPORAL],
    ),
}
_SLOW = {
    "stem_conv_kernel_size": (1, 7, 7),
    "stage1_pool": nn.Identity,  # So that the blocks have the same numbers.
    "stage_conv_a_kernel_size": (_POINTWISE, _POINTWISE, _TEMPORAL, _TEMPORAL),
}
# pytorchvideo's block list is: stem, res2, a pool over time, res3, res4, res5.
_BLOCKS_UP_TO_STAGE = (0, 1, 2, 4, 5, 6)


# These two do each residual and ReLU inside GN. They take over a block's layers, because
# pytorchvideo's constructors reset a subclass's type.
class GNStem3d(nn.Module):
    def __init__(self, stem: ResNetBasicStem) -> None:
        super().__init__()
        self.conv = stem.conv
        self.norm = stem.norm
        self.pool = stem.pool

    def forward(self, x: Tensor) -> Tensor:
        return self.pool(self.norm(self.conv(x), None, True))


class GNResBlock3d(nn.Module):
    def __init__(self, block: ResBlock) -> None:
        super().__init__()
        self.branch1_conv = block.branch1_conv
        self.branch1_norm = block.branch1_norm
        self.branch2 = block.branch2

    def forward(self, x: Tensor) -> Tensor:
        shortcut = x
        if self.branch1_conv is not None:
            shortcut = self.branch1_norm(self.branch1_conv(x))
        branch = self.branch2
        x = branch.norm_a(branch.conv_a(x), None, True)
        x = branch.norm_b(branch.conv_b(x), None, True)
        return branch.norm_c(branch.conv_c(x), shortcut, True)


class I3D(Backbone):
    """Maps clips (N, 3, T, H, W) to ``{"res5": (N, C, T/8, H/32, W/32)}``.

    Time is divided by 2 if the stem has no stride in it, and the Slow network keeps every frame.
    """

    def __init__(self, blocks: nn.ModuleList, out_channels: int) -> None:
        super().__init__()
        self.blocks = blocks
        self._out_features = ["res5"]
        self._out_feature_channels = {"res5": out_channels}
        self._out_feature_strides = {"res5": 32}

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        for block in self.blocks:
            x = block(x)
        return {"res5": x}


@register_backbone(input="video", standardizes=False, shape_keys=("MODEL.I3D.SLOW",))
def build_i3d_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> I3D:
    """Builds the I3D of ``MODEL.RESNETS`` and ``MODEL.I3D``."""
    settings = cfg.MODEL.RESNETS
    if settings.DEPTH not in (50, 101, 152):
        raise InputError(f"MODEL.RESNETS.DEPTH is {settings.DEPTH}; I3D takes 50, 101 or 152.")
    norm = norm_3d(cfg, settings.NORM)
    # pytorchvideo's own I3D takes 8 frames and keeps them all in its stem.
    time_stride = cfg.MODEL.I3D.STEM_TIME_STRIDE
    network = create_resnet(
        input_channel=input_shape.channels,
        model_depth=settings.DEPTH,
        norm=lambda num_features, **_: norm(num_features),
        stem=_unpadded_stem if time_stride > 1 else create_res_basic_stem,
        stem_dim_out=settings.STEM_OUT_CHANNELS,
        stem_conv_stride=(time_stride, 2, 2),
        stem_pool_kernel_size=(time_stride, 3, 3),
        stem_pool_stride=(time_stride, 2, 2),
        bottleneck=_stride_first_bottleneck if settings.STRIDE_IN_1X1 else create_bottleneck_block,
        activation=partial(nn.ReLU, inplace=True),
        head=None,
        **(_SLOW if cfg.MODEL.I3D.SLOW else _I3D),
    )
    backbone = I3D(network.blocks, settings.STEM_OUT_CHANNELS * 32)
    for parent, name, module in children_within(backbone):
        if isinstance(module, BottleneckBlock):
            nn.init.zeros_(module.norm_c.weight)  # pytorchvideo does this for BN only.
        elif isinstance(module, nn.Conv3d):
            if settings.NORM == WIDE_GN:
                add_bias(module)
            setattr(parent, name, rebuilt(module, RepeatableConv3d))
    if settings.NORM in GROUP_NORMS:
        _fuse(backbone.blocks)

    frozen = backbone.blocks[: _BLOCKS_UP_TO_STAGE[min(cfg.MODEL.BACKBONE.FREEZE_AT, 5)]]
    if has_batch_statistics(frozen):
        raise InputError(
            "I3D cannot freeze stages with BN: use MODEL.BACKBONE.FREEZE_AT 0, or NORM FrozenBN."
        )
    frozen.requires_grad_(False)
    return backbone


def _fuse(blocks: nn.ModuleList) -> None:
    blocks[0] = GNStem3d(blocks[0])
    for stage in blocks:
        if isinstance(stage, ResStage):
            stage.res_blocks = nn.ModuleList(map(GNResBlock3d, stage.res_blocks))


def _unpadded_stem(**kwargs: Any) -> nn.Module:
    # create_resnet pads the pool, which would give res2 nine frames for eight.
    return create_res_basic_stem(**kwargs | {"pool_padding": (0, 0, 0)})


def _stride_first_bottleneck(
    *, conv_a_stride: tuple, conv_b_stride: tuple, **kwargs: Any
) -> nn.Module:
    return create_bottleneck_block(
        conv_a_stride=conv_b_stride, conv_b_stride=conv_a_stride, **kwargs
    )
