"""Recognising BN layers and building what takes their place."""

import copy
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...errors import InputError
from .probing import find_activation, measure_affine

_RUNNING_STATISTICS = ("running_var", "running_std", "moving_var", "moving_variance")


class FusedGroupNorm(nn.GroupNorm):
    """GN between other layers.

    ``before`` holds the scales and offsets that no conv could take. ``after`` holds the dropout and
    the activation of a fused layer such as timm's ``BatchNormAct2d``.
    """

    def __init__(
        self, groups: int, channels: int, after: Iterable[nn.Module], device: torch.device
    ) -> None:
        super().__init__(groups, channels, device=device)
        self.before, self.after = nn.Identity(), nn.Sequential(*after)

    def forward(self, input: Tensor) -> Tensor:
        return self.after(
            F.group_norm(self.before(input), self.num_groups, self.weight, self.bias, self.eps)
        )


class FixedNorm(nn.Module):
    """BN as it acts at test time. Hooks on ``affine`` see its output before any fused activation."""

    def __init__(self, batch_norm: Any) -> None:
        super().__init__()
        self.fused = find_activation(batch_norm)
        self.affine = _TeachersAffine(*measure_affine(batch_norm, self.fused))

    def forward(self, x: Tensor) -> Tensor:
        return self.fused(self.affine(x))


class _TeachersAffine(nn.Module):
    """Its shift always takes a gradient, so that a backward pass reaches every norm."""

    def __init__(self, scale: Tensor, shift: Tensor) -> None:
        super().__init__()
        self.scale, self.shift = nn.Buffer(scale), shift.requires_grad_()

    def forward(self, x: Tensor) -> Tensor:
        shape = (-1,) + (1,) * (x.ndim - 2)
        return torch.addcmul(self.shift.view(shape), x, self.scale.view(shape))


class ChannelAffine(nn.Module):
    """A fixed scale and shift for each channel."""

    def __init__(self, scale: Tensor, shift: Tensor) -> None:
        super().__init__()
        self.scale, self.shift = nn.Buffer(scale), nn.Buffer(shift)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale + self.shift


def is_batch_norm(module: nn.Module) -> bool:
    """Frozen BN classes share no base class, so they are known by their statistics."""
    if isinstance(module, nn.modules.instancenorm._InstanceNorm):
        return False
    return any(hasattr(module, name) for name in _RUNNING_STATISTICS)


def fitting_groups(channels: int, num_groups: int, positions: int | None = None) -> int:
    """``num_groups`` if it divides ``channels``, else the largest divisor below it.

    Where that would erase the signal, groups are made larger: a group of one channel loses that
    channel's mean, and on a map of one position a small group has hardly any values left.
    """
    smallest_group = 8 if positions == 1 else 1 if channels % num_groups == 0 else 2
    limit = min(num_groups, channels // smallest_group)
    return max((groups for groups in range(1, limit + 1) if channels % groups == 0), default=1)


def make_group_norm(batch_norm: Any, groups: int, has_before: bool = False) -> Any:
    """Returns a GN layer with the gamma, beta and activation of ``batch_norm``."""
    fused = find_activation(batch_norm)
    channels = batch_norm.running_mean.numel()
    device = batch_norm.running_mean.device
    # The default eps, not the BN's: a checkpoint does not record it, so loaders assume the default.
    plain = not (fused or has_before)
    norm = (
        nn.GroupNorm(groups, channels, device=device)
        if plain
        else FusedGroupNorm(groups, channels, fused, device)
    )
    with torch.no_grad():
        for name in ("weight", "bias"):
            if (tensor := getattr(batch_norm, name, None)) is not None:
                norm.get_parameter(name).copy_(tensor.ravel())
    return norm


def copy_with_norms(model: nn.Module, make: Callable[[str, nn.Module], nn.Module]) -> nn.Module:
    """A float32 copy of ``model`` in eval mode, with ``make(name, layer)`` in place of each BN layer."""
    clone = copy.deepcopy(model).float().eval()
    made = {
        layer: make(name, layer) for name, layer in clone.named_modules() if is_batch_norm(layer)
    }
    for name, layer in list(clone.named_modules(remove_duplicate=False)):
        if layer in made:
            parent, _, child = name.rpartition(".")
            setattr(clone.get_submodule(parent), child, made[layer])
    return clone.eval()


def like(model: nn.Module, converted: nn.Module) -> nn.Module:
    """``converted`` in the dtype and the training modes of ``model``."""
    converted.train(model.training)
    twins = dict(converted.named_modules(remove_duplicate=False))
    for name, layer in model.named_modules():
        if name in twins:
            twins[name].training = layer.training
    tensors = itertools.chain(model.parameters(), model.buffers())
    return converted.to(next(tensor.dtype for tensor in tensors if tensor.is_floating_point()))


def scale_rows(filters: Tensor, scale: Tensor) -> Tensor:
    return filters * scale.view(-1, *[1] * (filters.ndim - 1))


def check_convertible(model: nn.Module) -> None:
    """Refuse a model that has no BN, or whose BN has nothing sound to imitate."""
    if is_batch_norm(model):
        raise InputError("the model is a single BatchNorm layer: wrap it in nn.Sequential")
    norms = {name: layer for name, layer in model.named_modules() if is_batch_norm(layer)}
    if not norms:
        raise InputError("the model has no BatchNorm layer to convert")
    for name, layer in norms.items():
        if getattr(layer, "running_mean", None) is None:
            raise InputError(f"{name} keeps no running_mean, so it cannot be converted")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.isnan().any():
            raise InputError(f"the model's {name} holds NaN")
