"""Learns what a BN layer computes in eval mode by calling it, since each class has its own rule."""

import copy
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import InputError

_NEUTRAL_VALUES = {"running_mean": 0, "bias": 0, "running_var": 1, "weight": 1}
_ACTIVATIONS = (nn.ReLU, nn.ReLU6, nn.SiLU, nn.GELU, nn.Hardswish, nn.Mish, nn.Sigmoid, nn.Tanh)


@torch.inference_mode(False)
def find_activation(layer: nn.Module) -> nn.Sequential:
    """Returns new modules that do what ``layer`` does after normalizing. Plain BN needs none.

    The result does not depend on the layer's statistics, gamma or beta.
    """
    neutral = _reset(layer, *_NEUTRAL_VALUES)
    probe = _make_probe(neutral)
    below, above = _slopes_at_zero(neutral, probe).sum(1)
    slope = round(float(below / above), 6)
    functions = [kind() for kind in _ACTIVATIONS] + [nn.LeakyReLU(slope), nn.ELU(slope)]
    # Children come first, since dropout does not show in eval mode.
    for children in (list(neutral.children()), []):
        for ending in ([], *([function] for function in functions)):
            activation = nn.Sequential(*children, *ending)
            with suppress(Exception):  # A child may be meant for other input.
                measure_affine(neutral, activation)
                return activation
    raise _refusal(layer)


@torch.inference_mode(False)
@torch.no_grad()
def measure_affine(layer: Any, activation: nn.Sequential) -> tuple[Tensor, Tensor]:
    """Returns the scale and shift (C,) for which ``layer`` is ``activation(scale * x + shift)``.

    Raises:
        InputError: If there are none.
    """
    probe = _make_probe(layer)
    shape = (-1,) + (1,) * (probe.ndim - 2)
    # Without mean and beta, an input of zero reaches the activation as zero.
    centred = _reset(layer, "running_mean", "bias")
    scale = _slopes_at_zero(centred, probe).sum(0) / _slopes_at_zero(activation, probe).sum(0)
    if activation:
        shift = -scale * layer.running_mean.ravel()
        if getattr(layer, "bias", None) is not None:
            shift += layer.bias.ravel()
    else:
        shift = _by_channel(layer(torch.zeros_like(probe)))[0]
    wanted = layer(probe.clone())
    found = activation(probe * scale.view(shape) + shift.view(shape))
    tolerance = 1e-4 * (1 + wanted.abs() + shift.abs().view(shape))
    if not ((found - wanted).abs() <= tolerance).all():
        raise _refusal(layer)
    return scale, shift


@torch.no_grad()
def _reset(layer: nn.Module, *names: str) -> nn.Module:
    """Returns a copy of ``layer`` in which the named tensors have no effect."""
    clone = copy.deepcopy(layer).eval()
    for name in names:
        if (tensor := getattr(clone, name, None)) is not None:
            tensor.fill_(_NEUTRAL_VALUES[name])
    return clone


def _make_probe(layer: Any) -> Tensor:
    """Returns an input of a rank that ``layer`` takes, with values of both signs and many sizes."""
    generator = torch.Generator().manual_seed(0)
    for dimensions in (2, 3, 1, 0):
        shape = (16, layer.running_mean.numel()) + (2,) * dimensions
        probe = (
            torch.empty(shape).uniform_(-8, 8, generator=generator).sinh().to(layer.running_mean)
        )
        with suppress(Exception):  # The user's layer may raise anything.
            if layer(probe.clone()).shape == shape:
                return probe
    raise _refusal(layer)


@torch.enable_grad()
def _slopes_at_zero(function: nn.Module, probe: Tensor) -> Tensor:
    """Returns each channel's derivative just below and just above zero, with shape (2, C)."""
    step = torch.full_like(probe[0], 1e-12)
    x = torch.stack([-step, step]).requires_grad_()
    (gradient,) = torch.autograd.grad(function(x.clone()).sum(), x)
    return _by_channel(gradient)


def _by_channel(x: Tensor) -> Tensor:
    return x.reshape(*x.shape[:2], -1)[..., 0].clone()


def _refusal(layer: nn.Module) -> InputError:
    return InputError(
        f"a {type(layer).__name__} layer does more than BN on input of shape (N, C, ...) and a "
        "common activation. Split it into a BatchNorm and a module that does the rest."
    )
