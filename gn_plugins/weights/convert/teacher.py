"""Measuring what each of the teacher's norms puts out, and how much each channel matters."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...errors import InputError
from .samples import Chunk
from .sensitivity import conv_sensitivities
from .structure import Site

# Of one call of a layer. A head may see a thousand regions in each image.
_MOST_ROWS = 32
# A channel that was idle on the few samples measured may not be on others.
_SENSITIVITY_FLOOR = 0.03


class Moments(NamedTuple):
    """Each channel's mean and standard deviation within each sample, both of shape (N, C)."""

    mean: Tensor
    std: Tensor

    @classmethod
    def of(cls, x: Tensor) -> "Moments":
        x = x[:: math.ceil(len(x) / _MOST_ROWS)]
        x = x.reshape(*x.shape[:2], -1)
        mean = x.mean(2)
        return cls(mean, torch.linalg.vector_norm(x - mean[..., None], dim=2) / x.shape[2] ** 0.5)

    @classmethod
    def join(cls, parts: Sequence["Moments"]) -> "Moments":
        return cls(
            torch.cat([part.mean for part in parts]), torch.cat([part.std for part in parts])
        )

    def pooled_std(self) -> Tensor:
        return (self.mean.var(0, correction=0) + self.std.square().mean(0)).sqrt()


@dataclass
class Target:
    """A norm's output, and what a squared error in a channel's mean or deviation costs the model."""

    moments: Moments
    mean_cost: Tensor
    std_cost: Tensor

    def worth(self) -> Tensor:
        """What it would cost to replace each channel by a constant."""
        mean, std = self.moments
        return self.mean_cost * mean.var(0, correction=0) + self.std_cost * std.square().mean(0)


def pick_positions(total: int, count: int, chunk_index: int) -> Tensor:
    """Random places in a flattened map: the same ones for the teacher and the student."""
    return torch.randperm(total, generator=torch.Generator().manual_seed(chunk_index))[:count]


def measure_teacher(
    teacher: nn.Module,
    chunks: Sequence[Chunk],
    parts: Sequence[str],
    sites: Sequence[Site],
    kept_positions: Mapping[str, int],
    tick: Callable[[], None],
) -> tuple[dict[str, Target], dict[str, list[Tensor]], dict[str, float]]:
    """Each norm's target, its outputs at ``kept_positions`` places, and each conv's sensitivity."""
    names = [site.norm for site in sites]
    costs, sensitivities = _sensitivities(teacher, chunks, parts, sites)
    moments: dict[str, list[Moments]] = {name: [] for name in names}
    outputs: dict[str, list[Tensor]] = {name: [] for name in names}

    def record(name: str, output: Tensor) -> None:
        moments[name].append(Moments.of(output))
        if not moments[name][-1].std.isfinite().all():
            raise InputError(
                f"{name} outputs NaN or infinite values: check the weights and preprocessing"
            )
        if kept_positions.get(name):
            flat = output.flatten(2)
            places = pick_positions(flat.shape[2], kept_positions[name], len(outputs[name]))
            outputs[name].append(flat[:, :, places].bfloat16())

    with _watching(teacher, names, record), torch.no_grad():
        for chunk in chunks:
            chunk.run(teacher)
            tick()
    targets = {
        name: Target(Moments.join(moments[name]), costs[name][0], costs[name][1]) for name in names
    }
    return targets, outputs, sensitivities


def _sensitivities(
    teacher: nn.Module, chunks: Sequence[Chunk], parts: Sequence[str], sites: Sequence[Site]
) -> tuple[dict[str, Tensor], dict[str, float]]:
    """Squared gradients of random projections of the output, to each channel's mean and deviation."""
    layers: dict[str, Any] = {
        site.norm: teacher.get_submodule(f"{site.norm}.affine") for site in sites
    }
    totals = {name: layer.scale.new_zeros(2, len(layer.scale)) for name, layer in layers.items()}

    def watch_gradient(name: str, output: Tensor) -> None:
        shape = (*output.shape[:2], -1)
        pattern = output.detach().reshape(shape)
        pattern = pattern - pattern.mean(2, keepdim=True)
        pattern /= pattern.square().mean((0, 2), keepdim=True).sqrt() + 1e-12

        def add(gradient: Tensor) -> None:
            gradient = gradient.reshape(shape)
            totals[name] += (
                torch.stack([gradient.sum(2), (gradient * pattern).sum(2)]).square().sum(1)
            )

        if output.requires_grad:
            output.register_hook(add)

    convs, shifts = (
        [site.conv for site in sites if site.conv],
        [layer.shift for layer in layers.values()],
    )
    with _watching(teacher, list(layers), watch_gradient):
        sensitivities = conv_sensitivities(teacher, chunks, parts, convs, shifts)
    costs = {
        name: (total + _SENSITIVITY_FLOOR * total.mean(1, keepdim=True)) / (total.mean() + 1e-30)
        + 1e-6
        for name, total in totals.items()
    }
    return costs, sensitivities


@contextmanager
def _watching(
    teacher: nn.Module, names: list[str], see: Callable[[str, Tensor], None]
) -> Iterator[None]:
    name_of = {teacher.get_submodule(f"{name}.affine"): name for name in names}
    with ExitStack() as hooks:
        for layer in name_of:
            hooks.enter_context(
                layer.register_forward_hook(
                    lambda layer, _, y: see(name_of[layer], y) if y.numel() else None
                )
            )
        yield
