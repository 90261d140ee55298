"""Convs that hand their residual and ReLU to GN, and that the backward pass may run again."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from detectron2.layers import Conv2d
from torch import Tensor, nn
from torch.nn import functional as F

from ..layers import GroupNorm
from ..layers.weight_norm import standardized, unit_length
from ..ops.extents import zero_outside
from ..ops.recompute import current, under_this_autocast

Conv = nn.Conv2d | nn.Conv3d


def _is_cheap(conv: Conv) -> bool:
    """Whether it is a widening 1x1 conv, which has the largest output for the least arithmetic."""
    return math.prod(conv.kernel_size) == 1 and conv.out_channels >= conv.in_channels


class NormedConv2d(Conv2d):
    """detectron2's conv, norm and activation, with the same keys.

    Args:
        filters: Reparametrises the weight before each use, as weight standardization does.
    """

    def __init__(
        self, *args: Any, filters: Callable[[Tensor], Tensor] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.filters = filters
        self.cheap = _is_cheap(self)

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        relu: bool = False,
        extents: Tensor | None = None,
    ) -> Tensor:
        """Applies the conv, the norm, the residual, the ReLU and the activation, in that order.

        Args:
            x: A tensor of shape (N, C, H, W).
            residual: Has the output's shape.
            relu: Whether a ReLU follows the residual.
            extents: (N, 2), each sample's own height and width in the output, which is zero
                outside them.
        """
        weight = self.weight
        if self.filters is not None:
            weight = self.filters(weight)
        norm = self.norm
        activation = self.activation
        if isinstance(norm, GroupNorm):
            if activation is F.relu or activation is F.relu_ or isinstance(activation, nn.ReLU):
                activation = None
                relu = True
            y = _convolve(self, x, weight, may_repeat=True)
            # A hook must see the true input.
            has_hooks = norm._forward_hooks or norm._forward_pre_hooks
            y = norm(y, residual, relu, extents=extents, inplace=not has_hooks)
        else:
            y = _convolve(self, x, weight, may_repeat=False)
            if norm is not None:
                y = norm(y)
            if residual is not None:
                y = y + residual
            if relu:
                y = y.relu()
            y = zero_outside(y, extents)
        if activation is not None:
            y = activation(y)
        return y


class RepeatableConv3d(nn.Conv3d):
    cheap = property(_is_cheap)

    def forward(self, input: Tensor) -> Tensor:
        return _convolve(self, input, self.weight, may_repeat=True)


def _convolve_on_cpu_autocast(conv: Conv, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    sides = zip(x.shape[2:], conv.kernel_size, conv.dilation, strict=False)
    if all(side > dilation * (kernel - 1) for side, kernel, dilation in sides):
        return conv._conv_forward(x, weight, bias)
    # In half precision, on a map that is narrower than the kernel spans, oneDNN's gradient of the
    # weight can be garbage, or corrupt the heap.
    half = torch.get_autocast_dtype("cpu")
    rounded = x.to(half)  # As for recomputation, which must not change the result.
    with torch.autocast("cpu", enabled=False):
        return conv._conv_forward(rounded.to(weight.dtype), weight, bias).to(half)


def _convolve(conv: Any, x: Tensor, weight: Tensor, may_repeat: bool) -> Tensor:
    bias = conv.bias
    convolve = conv._conv_forward
    if torch.is_autocast_enabled("cpu") and x.is_cpu:
        convolve = partial(_convolve_on_cpu_autocast, conv)
    if not may_repeat or torch.compiler.is_dynamo_compiling() or current.scope is None:
        return convolve(x, weight, bias)
    scope = current.scope
    device = x.device.type
    if torch.is_autocast_enabled(device) and x.dtype == torch.float32:
        x = scope.cast(x, torch.get_autocast_dtype(device))
    y = convolve(x, weight, bias)
    if scope.all_convs or conv.cheap:
        scope.forget(y, under_this_autocast(convolve, device), x, weight, bias)
    return y


def adopt_convs(part: nn.Module, standardize: bool) -> None:
    """Makes a NormedConv2d of each of a freshly built module's convs that needs it.

    Those are the convs that have GN, whose filters are to be reparametrised, or that have a
    stride, without which a narrow map does no harm in 2D. Convs with SyncBN are among them, since
    detectron2's refuses an empty batch that torch's SyncBN takes.

    Args:
        part: Changed in place. Its state dict keeps its keys.
        standardize: Whether convs that have a norm get weight standardization.
    """
    for parent, name, conv in children_within(part):
        if type(conv) is not Conv2d:
            continue
        norm = conv.norm
        filters = standardized if standardize and norm is not None else None
        if getattr(norm, "unit_filters", False):
            filters = unit_length
        if getattr(norm, "needs_conv_bias", False):
            add_bias(conv)
        if filters or isinstance(norm, GroupNorm | nn.SyncBatchNorm) or conv.stride != (1, 1):
            ours = rebuilt(
                conv, NormedConv2d, norm=norm, activation=conv.activation, filters=filters
            )
            replace_child(parent, name, ours)


def children_within(part: nn.Module) -> list[tuple[nn.Module, str, Any]]:
    """Returns each module below ``part`` with its parent and its name there, ready to replace."""
    return [(parent, *child) for parent in part.modules() for child in parent.named_children()]


def replace_child(parent: nn.Module, name: str, new: nn.Module) -> None:
    """Also in plain lists, where detectron2's FPN and heads keep their layers a second time."""
    old = parent.get_submodule(name)
    setattr(parent, name, new)
    for listed in vars(parent).values():
        if isinstance(listed, list):
            listed[:] = [new if item is old else item for item in listed]


def add_bias(conv: Conv) -> None:
    """Gives ``conv`` a bias of zeros, unless it has one."""
    if conv.bias is None:
        conv.bias = nn.Parameter(
            conv.weight.new_zeros(conv.out_channels), conv.weight.requires_grad
        )


def rebuilt(conv: Conv, kind: Callable[..., Conv], **options: object) -> Conv:
    """Returns a ``kind`` of conv that shares ``conv``'s parameters. Draws no random numbers."""
    twin = kind(
        conv.in_channels,
        conv.out_channels,
        conv.kernel_size,
        conv.stride,
        conv.padding,
        conv.dilation,
        conv.groups,
        padding_mode=conv.padding_mode,
        device="meta",
        **options,
    )
    twin.weight = conv.weight
    twin.bias = conv.bias
    return twin
