"""Recognising BN layers and building what takes their place."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import InputError
from ...layers import GroupNorm

_BATCH_NORM_FIELDS = ("weight", "bias", "running_mean", "running_var", "eps")


class GroupNormAct(GroupNorm):
    """GN followed by the dropout and activation of a fused layer such as timm's ``BatchNormAct2d``."""

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        output = super().forward(input, *args, **kwargs)
        for layer in self.children():
            output = layer(output)
        return output


class FixedNorm(nn.Module):
    """BN as it acts at test time. Hooks on ``affine`` see its output before any fused activation."""

    def __init__(self, batch_norm: Any) -> None:
        super().__init__()
        scale = (batch_norm.running_var + batch_norm.eps).rsqrt()
        if batch_norm.weight is not None:
            scale = scale * batch_norm.weight.detach()
        shift = -batch_norm.running_mean * scale
        if batch_norm.bias is not None:
            shift = shift + batch_norm.bias.detach()
        self.affine = ChannelAffine(scale, shift)
        self.fused = nn.Sequential(*batch_norm.children())

    def forward(self, x: Tensor) -> Tensor:
        return self.fused(self.affine(x))


class ChannelAffine(nn.Module):
    """A scale and a shift for each channel."""

    def __init__(self, scale: Tensor, shift: Tensor) -> None:
        super().__init__()
        self.scale = nn.Buffer(scale)
        self.shift = nn.Buffer(shift)

    def forward(self, x: Tensor) -> Tensor:
        shape = (-1,) + (1,) * (x.ndim - 2)
        return torch.addcmul(self.shift.view(shape), x, self.scale.view(shape))


def is_batch_norm(module: nn.Module) -> bool:
    """Frozen BN classes share no base class, so they are known by their fields."""
    if isinstance(module, nn.modules.instancenorm._InstanceNorm):
        return False
    return all(hasattr(module, field) for field in _BATCH_NORM_FIELDS)


def choose_groups(channels: int, num_groups: int, positions: int | None = None) -> int:
    """``num_groups`` if it divides ``channels``, else the largest divisor below it.

    Where that would erase the signal, groups are made larger: a group of one channel loses that
    channel's mean, and on a map of one position a small group has hardly any values left.
    """
    smallest_group = 8 if positions == 1 else 1 if channels % num_groups == 0 else 2
    limit = min(num_groups, channels // smallest_group)
    return max((groups for groups in range(1, limit + 1) if channels % groups == 0), default=1)


def make_group_norm(batch_norm: Any, groups: int) -> GroupNorm:
    """A GN layer with the gamma, beta and fused layers of ``batch_norm``."""
    fused = dict(batch_norm.named_children())
    statistics = batch_norm.running_mean
    # The default eps, not the BN's: a checkpoint does not record it, so loaders assume the default.
    norm = (GroupNormAct if fused else GroupNorm)(
        groups, len(statistics), device=statistics.device, dtype=statistics.dtype
    )
    for name, layer in fused.items():
        norm.add_module(name, layer)
    with torch.no_grad():
        if batch_norm.weight is not None:
            norm.weight.copy_(batch_norm.weight)
        if batch_norm.bias is not None:
            norm.bias.copy_(batch_norm.bias)
    return norm


def copy_with_norms(model: nn.Module, make: Callable[[str, nn.Module], nn.Module]) -> nn.Module:
    """A float32 copy of ``model`` in eval mode, with ``make(name, layer)`` in place of each BN layer."""
    clone = copy.deepcopy(model).float()
    made = {layer: make(name, layer) for name, layer in clone.named_modules() if is_batch_norm(layer)}
    for name, layer in list(clone.named_modules(remove_duplicate=False)):
        if layer in made:
            parent, _, child = name.rpartition(".")
            setattr(clone.get_submodule(parent), child, made[layer])
    return clone.eval()


def check_convertible(model: nn.Module) -> None:
    """Refuse a model that has no BN, or whose BN has nothing sound to imitate."""
    if is_batch_norm(model):
        raise InputError("the model is a single BatchNorm layer: wrap it in nn.Sequential")
    norms = {name: layer for name, layer in model.named_modules() if is_batch_norm(layer)}
    if not norms:
        raise InputError("the model has no BatchNorm layer to convert")
    for name, layer in norms.items():
        if layer.running_var is None:
            raise InputError(f"{name} keeps no running statistics, so it has no test-time output to match")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.isnan().any():
            raise InputError(f"the model's {name} holds NaN")
