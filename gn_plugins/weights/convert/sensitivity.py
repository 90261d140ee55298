"""How much a model's output depends on each channel and on each conv, from random projections of it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .outputs import outputs_of
from .samples import VALUES_PER_SAMPLE, Chunk

# About this many samples are enough, or as many large ones as have this many values.
_SAMPLES, _MOST_VALUES = 32, 96 * VALUES_PER_SAMPLE
# Below this, eps would begin to count in a group's variance.
_LEAST_FACTOR = 0.01


def conv_sensitivities(
    model: nn.Module,
    chunks: Sequence[Chunk],
    parts: Sequence[str],
    convs: Sequence[str],
    also: Sequence[Tensor] = (),
) -> dict[str, float]:
    """The squared gradient to each conv's weight. The backward passes reach the tensors in ``also`` too."""
    weights = [model.get_parameter(f"{name}.weight") for name in convs]
    totals, generator, spent = (
        dict.fromkeys(convs, 0.0),
        torch.Generator().manual_seed(0),
        torch.zeros(2),
    )
    with torch.enable_grad(), _trainable(weights):
        for chunk in chunks:
            outputs = outputs_of(model, chunk, parts)
            if outputs:
                projection = torch.stack(
                    [(x * torch.randn(x.shape, generator=generator).to(x)).sum() for x in outputs]
                )
                gradients = torch.autograd.grad(
                    projection.sum(), [*weights, *also], allow_unused=True
                )
                for name, gradient in zip(convs, gradients, strict=False):
                    totals[name] += (
                        0 if gradient is None else float(gradient.double().square().sum())
                    )
            spent += torch.tensor([chunk.samples / _SAMPLES, chunk.values / _MOST_VALUES])
            if spent.max() >= 1:
                break
    return totals


def match_sensitivities(
    student: nn.Module, chunks: Sequence[Chunk], parts: Sequence[str], wanted: Mapping[str, float]
) -> None:
    """GN ignores a conv's scale, but its gradient falls with it. This makes a step do what it did before."""
    for name, found in (
        conv_sensitivities(student, chunks, parts, list(wanted)).items() if wanted else ()
    ):
        conv: Any = student.get_submodule(name)
        factor = (found / wanted[name]) ** 0.5 if found > 0 and wanted[name] > 0 else 1
        for parameter in (conv.weight, conv.bias) if conv.bias is not None else (conv.weight,):
            parameter *= max(factor, _LEAST_FACTOR)


@contextmanager
def _trainable(parameters: Sequence[Tensor]) -> Iterator[None]:
    frozen = [parameter.requires_grad_() for parameter in parameters if not parameter.requires_grad]
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)
