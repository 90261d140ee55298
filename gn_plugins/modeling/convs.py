"""Convs that hand their residual and ReLU to GN, and that the backward pass may run again."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import Conv2d
from torch import Tensor, nn
from torch.nn import functional as F

from ..layers import GroupNorm
from ..layers.filters import standardized, unit_length
from ..ops.extents import zero_outside
from ..ops.recompute import current, under_this_autocast


class NormedConv2d(Conv2d):
    """detectron2's conv, norm and activation, with the same keys. ``filters`` reparametrises the weight."""

    def __init__(
        self, *args: Any, filters: Callable[[Tensor], Tensor] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.filters, self.cheap = filters, _is_cheap(self)

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        relu: bool = False,
        extents: Tensor | None = None,
    ) -> Tensor:
        """``extents`` are those of the output."""
        weight = self.weight if self.filters is None else self.filters(self.weight)
        norm, activation = self.norm, self.activation
        if isinstance(norm, GroupNorm):
            if activation is F.relu or activation is F.relu_ or isinstance(activation, nn.ReLU):
                activation, relu = None, True
            y = _repeatable_conv(F.conv2d, self, x, weight, self.cheap)
            watched = (
                norm._forward_hooks or norm._forward_pre_hooks
            )  # A hook must see the true input.
            y = norm(y, residual, relu, extents=extents, inplace=not watched)
        else:
            y = norm(self._conv_forward(x, weight, self.bias))
            y = y if residual is None else y + residual
            y = zero_outside(y.relu() if relu else y, extents)
        return y if activation is None else activation(y)


class RepeatableConv3d(nn.Conv3d):
    def forward(self, input: Tensor) -> Tensor:
        return _repeatable_conv(F.conv3d, self, input, self.weight, _is_cheap(self))


def _is_cheap(conv: nn.Conv2d | nn.Conv3d) -> bool:
    """These have the largest outputs for the least arithmetic."""
    return math.prod(conv.kernel_size) == 1 and conv.out_channels >= conv.in_channels


def _repeatable_conv(
    function: Callable[..., Tensor],
    conv: nn.Conv2d | nn.Conv3d,
    x: Tensor,
    weight: Tensor,
    cheap: bool,
) -> Tensor:
    scope, bias = None if torch.compiler.is_dynamo_compiling() else current.scope, conv.bias
    convolve = partial(
        function,
        stride=conv.stride,
        padding=conv.padding,
        dilation=conv.dilation,
        groups=conv.groups,
    )
    if scope is None:
        return convolve(x, weight, bias)
    device = x.device.type
    if torch.is_autocast_enabled(device) and x.dtype == torch.float32:
        x = scope.cast(x, torch.get_autocast_dtype(device))
    y = convolve(x, weight, bias)
    if scope.all_convs or cheap:
        scope.forget(y, under_this_autocast(convolve, device), x, weight, bias)
    return y


def adopt_convs(part: nn.Module, cfg: CfgNode) -> None:
    replace_convs(part, cfg.MODEL.WEIGHT_STANDARDIZATION)


def replace_convs(part: nn.Module, standardize: bool) -> None:
    """Make a NormedConv2d of each conv in ``part`` that has GN or needs its filters changed."""
    for parent in list(part.modules()):
        for name, conv in list(parent.named_children()):
            if not isinstance(conv, nn.Conv2d) or type(conv) is not Conv2d or conv.norm is None:
                continue
            filters = standardized if standardize else None
            filters = unit_length if getattr(conv.norm, "unit_filters", False) else filters
            if filters is None and not isinstance(conv.norm, GroupNorm):
                continue
            if getattr(conv.norm, "needs_conv_bias", False):
                add_bias(conv)
            ours = rebuilt(
                conv, NormedConv2d, norm=conv.norm, activation=conv.activation, filters=filters
            )
            setattr(parent, name, ours)
            # detectron2's FPN and heads also keep their convs in plain lists.
            for listed in vars(parent).values():
                if isinstance(listed, list) and conv in listed:
                    listed[listed.index(conv)] = ours


def add_bias(conv: nn.Conv2d | nn.Conv3d) -> None:
    if conv.bias is None:
        conv.bias = nn.Parameter(
            conv.weight.new_zeros(conv.out_channels), conv.weight.requires_grad
        )


def rebuilt(
    conv: nn.Conv2d | nn.Conv3d, kind: Callable[..., nn.Module], **options: Any
) -> nn.Module:
    """A ``kind`` of conv with ``conv``'s own parameters. Draws no random numbers."""
    sizes = (
        conv.in_channels,
        conv.out_channels,
        conv.kernel_size,
        conv.stride,
        conv.padding,
        conv.dilation,
    )
    twin: Any = kind(
        *sizes, conv.groups, conv.bias is not None, conv.padding_mode, device="meta", **options
    )
    twin.weight, twin.bias = conv.weight, conv.bias
    return twin
