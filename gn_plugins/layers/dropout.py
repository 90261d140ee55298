"""Dropout that does not depend on how a batch is split."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..transfer import upload


def seeded_dropout(x: Tensor, probability: float, seeds: Sequence[int] | None) -> Tensor:
    """Applies dropout with a mask that each sample draws from its own seed.

    Args:
        x: Features of shape (N, C).
        probability: The chance that a value is zeroed.
        seeds: One for each sample, or None to draw from torch's global generator.

    Returns:
        A tensor of shape (N, C).
    """
    if seeds is None:
        draws = [torch.rand(x.shape[1]) for _ in range(len(x))]
    else:
        draws = [torch.rand(x.shape[1], generator=torch.Generator().manual_seed(s)) for s in seeds]
    return x * upload((torch.stack(draws) >= probability) / (1 - probability), x.device, x.dtype)
