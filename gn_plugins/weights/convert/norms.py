"""Recognises BN layers, learns what they compute, and builds what takes their place.

Each BN class has its own rule for eval mode, so a layer's rule is learned by calling it.
"""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...errors import InputError
from ...layers.group_norm import dividing_groups

_RUNNING_STATISTICS = ("running_var", "running_std", "moving_var", "moving_variance")
_NEUTRAL_VALUES = {"running_mean": 0, "bias": 0, "running_var": 1, "weight": 1}
_ACTIVATIONS = (nn.ReLU, nn.ReLU6, nn.SiLU, nn.GELU, nn.Hardswish, nn.Mish, nn.Sigmoid, nn.Tanh)


class FusedGroupNorm(nn.GroupNorm):
    """GN between other layers.

    ``before`` holds the scales and offsets that no conv could take. ``after`` holds the dropout and
    the activation of a fused layer such as timm's ``BatchNormAct2d``.
    """

    def __init__(self, groups: int, channels: int, after: nn.Sequential) -> None:
        super().__init__(groups, channels)
        self.before = nn.Identity()
        self.after = after

    def forward(self, input: Tensor) -> Tensor:
        x = self.before(input)
        return self.after(F.group_norm(x, self.num_groups, self.weight, self.bias, self.eps))


class ChannelAffine(nn.Module):
    """A fixed scale and shift for each channel, both of shape (C, 1, ...)."""

    def __init__(self, scale: Tensor, shift: Tensor) -> None:
        super().__init__()
        # Not buffers, which Opacus refuses.
        self.scale = nn.Parameter(scale, requires_grad=False)
        self.shift = nn.Parameter(shift, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale + self.shift


class TeacherAffine(ChannelAffine):
    """The scale and shift of a BN layer, both of shape (C,), for input of any rank."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(per_channel(self.shift, x.ndim), x, per_channel(self.scale, x.ndim))


class FixedNorm(nn.Module):
    """BN as it acts in eval mode. Hooks on ``affine`` see its output before a fused activation."""

    def __init__(self, batch_norm: nn.Module) -> None:
        super().__init__()
        self.fused = find_activation(batch_norm)
        self.affine = TeacherAffine(*measure_affine(batch_norm, self.fused))

    def forward(self, x: Tensor) -> Tensor:
        return self.fused(self.affine(x))


def find_affines(teacher: nn.Module) -> dict[str, TeacherAffine]:
    """Returns the ``affine`` of each ``FixedNorm``, by the norm's name."""
    return {
        name: layer.affine
        for name, layer in teacher.named_modules()
        if isinstance(layer, FixedNorm)
    }


def per_channel(values: Tensor, ndim: int) -> Tensor:
    """Views ``values`` (C,) so that they broadcast over input (N, C, ...) of rank ``ndim``."""
    return values.view(-1, *[1] * (ndim - 2))


def scale_output(conv: nn.modules.conv._ConvNd, scale: Tensor | float) -> None:
    """Multiplies a conv's filters and bias in place, by one number or by one for each channel."""
    conv.weight.movedim(0, -1).mul_(scale)
    if conv.bias is not None:
        conv.bias.mul_(scale)


def is_batch_norm(module: nn.Module) -> bool:
    """Frozen BN classes share no base class, so they are known by their statistics."""
    if isinstance(module, nn.modules.instancenorm._InstanceNorm):
        return False
    return any(hasattr(module, name) for name in _RUNNING_STATISTICS)


def check_convertible(model: nn.Module) -> None:
    """Refuses a model that has no BN, or whose BN has no sound statistics."""
    if is_batch_norm(model):
        raise InputError("the model is a single BatchNorm layer: wrap it in nn.Sequential")
    if not any(map(is_batch_norm, model.modules())):
        raise InputError("the model has no BatchNorm layer to convert")
    for name, layer in model.named_modules():
        if is_batch_norm(layer) and getattr(layer, "running_mean", None) is None:
            raise InputError(f"{name} keeps no running_mean, so it cannot be converted")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.isnan().any():
            raise InputError(f"the model's {name} holds NaN")


def fitting_groups(channels: int, num_groups: int, positions: int | None = None) -> int:
    """Chooses a layer's number of groups.

    Groups are made larger where they would erase the signal: a group of one channel loses that
    channel's mean, and on a map of one position a small group has hardly any values left.

    Args:
        channels: The layer's channels.
        num_groups: The count that was asked for.
        positions: The size of the layer's feature map, such as H * W, if it is known.

    Returns:
        ``num_groups`` if it divides ``channels``, or else the largest divisor below it.
    """
    limit = num_groups
    if positions == 1:
        limit = min(limit, channels // 8)
    elif channels % num_groups:
        limit = min(limit, channels // 2)
    return dividing_groups(channels, limit)


@torch.no_grad()
def make_group_norm(batch_norm: Any, groups: int, has_before: bool = False) -> nn.GroupNorm:
    """Builds the GN layer that takes the place of a BN layer.

    Args:
        batch_norm: A layer for which ``is_batch_norm`` holds.
        groups: The number of groups.
        has_before: Whether the layer needs a ``before``, for scales that no conv can take.

    Returns:
        A layer with the gamma, beta, activation and device of ``batch_norm``. Its eps is the
            default, because a checkpoint does not record it and loaders assume the default.
    """
    activation = find_activation(batch_norm)
    channels = batch_norm.running_mean.numel()
    norm = nn.GroupNorm(groups, channels)
    if activation or has_before:
        norm = FusedGroupNorm(groups, channels, activation)
    for name, parameter in norm.named_parameters(recurse=False):
        tensor = getattr(batch_norm, name, None)
        if tensor is not None:
            parameter.copy_(tensor.ravel())
    return norm.to(batch_norm.running_mean.device)


def copy_with_norms(model: nn.Module, make: Callable[[str, nn.Module], nn.Module]) -> nn.Module:
    """Copies a model with other layers in place of its BN.

    Args:
        model: It is not changed.
        make: Takes a BN layer's name and the layer, and returns its replacement. It is called once
            for a layer that the model holds under several names.

    Returns:
        A float32 copy in eval mode.
    """
    # deepcopy takes these as the layers' finished copies, wherever the model holds them.
    replacements = {
        id(layer): make(name, copy.deepcopy(layer).float().eval())
        for name, layer in model.named_modules()
        if is_batch_norm(layer)
    }
    return copy.deepcopy(model, replacements).float().eval()


def match_dtype_and_mode(converted: nn.Module, model: nn.Module) -> nn.Module:
    """Gives ``converted`` the dtype of ``model`` and each layer's training mode, and returns it."""
    converted.train(model.training)
    layers = dict(converted.named_modules(remove_duplicate=False))
    for name, layer in model.named_modules():
        if name in layers:
            layers[name].training = layer.training
    tensors = (*model.parameters(), *model.buffers())
    return converted.to(next(tensor.dtype for tensor in tensors if tensor.is_floating_point()))


@torch.inference_mode(False)
def find_activation(layer: nn.Module) -> nn.Sequential:
    """Returns new modules that do what ``layer`` does after normalizing. Plain BN needs none.

    The result does not depend on the layer's statistics, gamma or beta.
    """
    neutral = _neutralized(layer, *_NEUTRAL_VALUES)
    below, above = _slopes_at_zero(neutral, _make_probe(neutral)).sum(1)
    slope = round(float(below / above), 6)
    functions = [kind() for kind in _ACTIVATIONS] + [nn.LeakyReLU(slope), nn.ELU(slope)]
    endings = [[], *([function] for function in functions)]
    # Children come first, since dropout does not show in eval mode.
    for children in (list(neutral.children()), []):
        for ending in endings:
            activation = nn.Sequential(*children, *ending)
            with suppress(Exception):  # A child may be meant for other input.
                measure_affine(neutral, activation)
                return activation
    raise _unsupported(layer)


@torch.inference_mode(False)
@torch.no_grad()
def measure_affine(layer: Any, activation: nn.Sequential) -> tuple[Tensor, Tensor]:
    """Returns the scale and shift (C,) for which ``layer`` is ``activation(scale * x + shift)``.

    Raises:
        InputError: If there are none.
    """
    probe = _make_probe(layer)
    # Without mean and beta, an input of zero reaches the activation as zero.
    centred = _neutralized(layer, "running_mean", "bias")
    scale = _slopes_at_zero(centred, probe).sum(0) / _slopes_at_zero(activation, probe).sum(0)
    if activation:
        shift = -scale * layer.running_mean.ravel()
        if getattr(layer, "bias", None) is not None:
            shift += layer.bias.ravel()
    else:
        shift = _first_position(layer(torch.zeros_like(probe)))[0]
    expected = layer(probe.clone())
    offset = per_channel(shift, probe.ndim)
    found = activation(probe * per_channel(scale, probe.ndim) + offset)
    tolerance = 1e-4 * (1 + expected.abs() + offset.abs())
    if not ((found - expected).abs() <= tolerance).all():
        raise _unsupported(layer)
    return scale, shift


@torch.no_grad()
def _neutralized(layer: nn.Module, *names: str) -> nn.Module:
    """Returns a copy of ``layer`` in which the named tensors have no effect."""
    clone = copy.deepcopy(layer).eval()
    for name in names:
        tensor = getattr(clone, name, None)
        if tensor is not None:
            tensor.fill_(_NEUTRAL_VALUES[name])
    return clone


def _make_probe(layer: Any) -> Tensor:
    """Returns an input of a rank that ``layer`` takes, with values of both signs and many sizes."""
    generator = torch.Generator().manual_seed(0)
    for dimensions in (2, 3, 1, 0):
        shape = (16, layer.running_mean.numel()) + (2,) * dimensions
        probe = torch.empty(shape).uniform_(-8, 8, generator=generator).sinh()
        probe = probe.to(layer.running_mean)
        with suppress(Exception):  # The user's layer may raise anything.
            if layer(probe.clone()).shape == shape:
                return probe
    raise _unsupported(layer)


@torch.enable_grad()
def _slopes_at_zero(function: nn.Module, probe: Tensor) -> Tensor:
    """Returns each channel's derivative just below and just above zero, with shape (2, C)."""
    step = torch.full_like(probe[0], 1e-12)
    x = torch.stack([-step, step]).requires_grad_()
    (gradient,) = torch.autograd.grad(function(x.clone()).sum(), x)
    return _first_position(gradient)


def _first_position(x: Tensor) -> Tensor:
    """(N, C, ...) -> (N, C)"""
    return x.reshape(*x.shape[:2], -1)[..., 0].clone()


def _unsupported(layer: nn.Module) -> InputError:
    return InputError(
        f"a {type(layer).__name__} layer does more than BN on input of shape (N, C, ...) and a "
        "common activation. Split it into a BatchNorm and a module that does the rest."
    )
