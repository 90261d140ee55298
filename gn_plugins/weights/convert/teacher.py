"""Measures what each of the teacher's norms puts out, and how much each channel and conv matters.

How much something matters is its squared gradient from random projections of the model's output.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...errors import InputError
from .norms import scale_output
from .outputs import outputs_of, watch_outputs
from .samples import VALUES_PER_SAMPLE, Chunk
from .structure import Sites, get_conv

# Of one call of a layer. A head may see a thousand regions in each image.
_MAX_ROWS = 32
# A channel that was idle on the few samples measured may not be on others.
_SENSITIVITY_FLOOR = 0.03
# Gradients are measured on about this many samples, or on as many large ones as have these values.
_GRADIENT_SAMPLES = 32
_GRADIENT_VALUES = 96 * VALUES_PER_SAMPLE
# With a conv scaled by less than this, eps would begin to count in a group's variance.
_MIN_CONV_SCALE = 0.01

# The squared gradient to each conv's weight, by the conv's name.
Sensitivities = dict[str, float]


class Moments(NamedTuple):
    """Each channel's mean and standard deviation within each sample, both of shape (N, C)."""

    mean: Tensor
    std: Tensor

    @classmethod
    def of(cls, x: Tensor) -> "Moments":
        """Measures ``x`` of shape (N, C, ...)."""
        x = x[:: math.ceil(len(x) / _MAX_ROWS)]
        x = x.reshape(*x.shape[:2], -1)
        mean = x.mean(2)
        return cls(mean, torch.linalg.vector_norm(x - mean[..., None], dim=2) / x.shape[2] ** 0.5)

    @classmethod
    def cat(cls, parts: Iterable["Moments"]) -> "Moments":
        means, stds = zip(*parts, strict=True)
        return cls(torch.cat(means), torch.cat(stds))

    def scaled(self, scale: Tensor, offset: Tensor) -> "Moments":
        """Returns the moments of ``scale * x + offset``. The std takes the sign of ``scale``."""
        return Moments(self.mean * scale + offset, self.std * scale)

    def pooled_std(self) -> Tensor:
        """Returns each channel's deviation over all samples and positions, with shape (C,)."""
        return (self.mean.var(0, correction=0) + self.std.square().mean(0)).sqrt()


@dataclass
class Target:
    """What one of the teacher's norms puts out."""

    moments: Moments
    # What a squared error in each channel's mean or deviation costs the model, with shape (C,).
    mean_cost: Tensor
    std_cost: Tensor

    def importance(self) -> Tensor:
        """Returns what it would cost to replace each channel by a constant, with shape (C,)."""
        mean, std = self.moments
        return self.mean_cost * mean.var(0, correction=0) + self.std_cost * std.square().mean(0)


# By the norm's name.
Targets = dict[str, Target]


def measure_teacher(
    teacher: nn.Module,
    chunks: list[Chunk],
    parts: list[str],
    sites: Sites,
    after_chunk: Callable,
) -> tuple[Targets, Sensitivities]:
    """Runs the teacher on all chunks.

    Args:
        after_chunk: Is called without arguments.

    Returns:
        Each norm's target, and each conv's sensitivity.
    """
    affines = {name: site.affine for name, site in sites.items()}
    # The squared gradients to each channel's mean and deviation, with shape (2, C).
    totals = {name: layer.scale.new_zeros(2, len(layer.scale)) for name, layer in affines.items()}
    moments = defaultdict(list)

    def record_gradient(name: str, _: tuple, output: Tensor) -> None:
        if not (output.numel() and output.requires_grad):
            return
        pattern = output.detach().reshape(*output.shape[:2], -1)
        pattern = pattern - pattern.mean(2, keepdim=True)
        pattern /= pattern.square().mean((0, 2), keepdim=True).sqrt() + 1e-12

        def add(gradient: Tensor) -> None:
            gradient = gradient.reshape_as(pattern)
            per_sample = torch.stack([gradient.sum(2), (gradient * pattern).sum(2)])
            totals[name] += per_sample.square().sum(1)

        output.register_hook(add)

    def record_output(name: str, _: tuple, output: Tensor) -> None:
        if not output.numel():
            return
        moments[name].append(Moments.of(output))
        if not moments[name][-1].std.isfinite().all():
            raise InputError(
                f"{name} outputs NaN or infinite values: check the weights and preprocessing"
            )

    convs = [site.conv for site in sites.values() if site.conv]
    shifts = [layer.shift.requires_grad_() for layer in affines.values()]  # To reach every norm.
    with watch_outputs(affines, record_gradient):
        sensitivities = _measure_sensitivities(teacher, chunks, parts, convs, *shifts)
    with watch_outputs(affines, record_output):
        for chunk in chunks:
            chunk.run(teacher)
            after_chunk()

    targets = {}
    for name, total in totals.items():
        floored = total + _SENSITIVITY_FLOOR * total.mean(1, keepdim=True)
        mean_cost, std_cost = floored / (total.mean() + 1e-30) + 1e-6
        targets[name] = Target(Moments.cat(moments[name]), mean_cost, std_cost)
    return targets, sensitivities


def match_sensitivities(
    student: nn.Module, chunks: list[Chunk], parts: list[str], wanted: Sensitivities
) -> None:
    """Scales each conv so that an SGD step does what it did in the teacher.

    GN ignores a conv's scale, but the conv's gradient falls with it.
    """
    if not wanted:
        return
    for name, found in _measure_sensitivities(student, chunks, parts, list(wanted)).items():
        if found > 0 and wanted[name] > 0:
            scale = max((found / wanted[name]) ** 0.5, _MIN_CONV_SCALE)
            scale_output(get_conv(student, name), scale)


@torch.enable_grad()
def _measure_sensitivities(
    model: nn.Module, chunks: list[Chunk], parts: list[str], convs: list[str], *others: Tensor
) -> Sensitivities:
    """Measures ``convs``, which may not be frozen. The backward passes also reach ``others``."""
    weights = [model.get_parameter(f"{name}.weight") for name in convs]
    totals = dict.fromkeys(convs, 0.0)
    generator = torch.Generator().manual_seed(0)
    samples = values = 0
    for chunk in chunks:
        outputs = outputs_of(model, chunk, parts)
        if outputs:
            terms = [(x * torch.randn(x.shape, generator=generator).to(x)).sum() for x in outputs]
            gradients = torch.autograd.grad(terms, [*weights, *others], allow_unused=True)
            for name, gradient in zip(convs, gradients, strict=False):
                if gradient is not None:
                    totals[name] += float(gradient.double().square().sum())
        samples += chunk.samples
        values += chunk.numel()
        if samples >= _GRADIENT_SAMPLES or values >= _GRADIENT_VALUES:
            break
    return totals
