"""The ResNet I3D of the GN and Non-local papers, built with pytorchvideo."""

from collections.abc import Callable
from functools import partial
from typing import Any

from pytorchvideo.models.net import Net
from pytorchvideo.models.resnet import (
    BottleneckBlock,
    ResBlock,
    ResStage,
    create_bottleneck_block,
    create_resnet,
)
from pytorchvideo.models.stem import ResNetBasicStem, create_res_basic_stem
from torch import Tensor, nn

from ..errors import InputError
from .convs import RepeatableConv3d, add_bias, children_within, rebuilt
from .group_norm import GroupNorm

_STEM_FRAMES = 5
_TEMPORAL = (3, 1, 1)
_POINTWISE = (1, 1, 1)
# What sets the two networks apart. The kernels are those of each stage's first convs, in turn.
_I3D = {
    "stem_conv_kernel_size": (_STEM_FRAMES, 7, 7),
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


def create_i3d(
    depth: int,
    norm: Callable[[int], nn.Module],
    *,
    width: int,
    time_stride: int,
    slow: bool,
    stride_in_1x1: bool,
    bias: bool,
    **options: Any,
) -> Net:
    """Builds the network. Its blocks are the stem, res2, a pool, res3, res4, res5 and any head.

    Args:
        depth: 50, 101 or 152.
        norm: From a channel count to a layer.
        width: The stem's channels. res5 has 32 times as many.
        time_stride: That of the stem's conv and of its pool. pytorchvideo's own I3D has 1.
        slow: Whether to build SlowFast's Slow network, which keeps every frame.
        stride_in_1x1: Whether a block's first conv has its stride.
        bias: Whether the convs have one.
        **options: For pytorchvideo's ``create_resnet``.
    """
    if depth not in (50, 101, 152):
        raise InputError(f"The depth is {depth}; I3D takes 50, 101 or 152.")
    network = create_resnet(
        model_depth=depth,
        norm=lambda num_features, **_: norm(num_features),
        stem=_unpadded_stem if time_stride > 1 else create_res_basic_stem,
        stem_dim_out=width,
        stem_conv_stride=(time_stride, 2, 2),
        stem_pool_kernel_size=(time_stride, 3, 3),
        stem_pool_stride=(time_stride, 2, 2),
        bottleneck=_stride_first_bottleneck if stride_in_1x1 else create_bottleneck_block,
        activation=partial(nn.ReLU, inplace=True),
        **(_SLOW if slow else _I3D),
        **options,
    )
    for parent, name, module in children_within(network):
        if isinstance(module, BottleneckBlock):
            nn.init.zeros_(module.norm_c.weight)  # pytorchvideo does this for BN only.
        elif isinstance(module, nn.Conv3d):
            if bias:
                add_bias(module)
            setattr(parent, name, rebuilt(module, RepeatableConv3d))
    if isinstance(network.blocks[0].norm, GroupNorm):
        _fuse(network.blocks)
    return network


def inflated(
    tensors: dict[str, Tensor], targets: dict[str, Tensor], motion_gain: float
) -> dict[str, Tensor]:
    """Returns ``tensors`` with each image kernel inflated whose target is a video kernel."""
    return tensors | {
        name: inflate(tensors[name], target.shape[2], motion_gain)
        for name, target in targets.items()
        if target.dim() == 5 and name in tensors and tensors[name].dim() == 4
    }


def inflate(kernel: Tensor, frames: int, motion_gain: float = 0) -> Tensor:
    """Turns an image kernel (C_out, C_in, H, W) into a video kernel (C_out, C_in, frames, H, W).

    It gives a still clip the result that ``kernel`` gives the clip's frame. The paper's kernel
    averages the frames, which blurs motion. With a ``motion_gain`` it takes the middle frame, and
    the stem's adds that frame's differences from its two neighbours, each times the gain.
    """
    kernel = kernel.float().unsqueeze(2)
    if not motion_gain:
        return (kernel / frames).expand(-1, -1, frames, -1, -1)
    taps = kernel.new_zeros(frames, 1, 1)
    if frames == _STEM_FRAMES:
        taps[1::2] = -motion_gain
    taps[frames // 2] = 1 - taps.sum()
    return kernel * taps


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
