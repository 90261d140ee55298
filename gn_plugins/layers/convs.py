"""Convs that the backward pass may run again, and how to put them into a built model."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..ops.recompute import current, under_this_autocast

Conv = nn.Conv2d | nn.Conv3d


def is_cheap(conv: Conv) -> bool:
    """Whether it is a widening 1x1 conv, which has the largest output for the least arithmetic."""
    return math.prod(conv.kernel_size) == 1 and conv.out_channels >= conv.in_channels


class RepeatableConv3d(nn.Conv3d):
    cheap = property(is_cheap)

    def forward(self, input: Tensor) -> Tensor:
        return run_conv(self, input, self.weight, may_repeat=True)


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


def run_conv(conv: Any, x: Tensor, weight: Tensor, may_repeat: bool) -> Tensor:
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


def add_bias(conv: nn.modules.conv._ConvNd) -> None:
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
