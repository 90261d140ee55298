"""Dropout that does not depend on how a batch is split."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..transfer import upload


def seeded_dropout(x: Tensor, share: float, seeds: Sequence[int] | None) -> Tensor:
    """Each row of ``x`` draws its mask from its own seed; without seeds, from torch's generator."""
    generators = (
        [None] * len(x) if seeds is None else [torch.Generator().manual_seed(s) for s in seeds]
    )
    draws = torch.stack([torch.rand(x.shape[1], generator=generator) for generator in generators])
    return x * upload((draws >= share) / (1 - share), x.device, x.dtype)
