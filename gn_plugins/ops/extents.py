"""Extents: how much of a padded map belongs to each sample.

They are integers of shape (N, spatial dims), and a sample lies in the map's top left corner. None
means that every sample fills the map.
"""

import torch
from torch import Tensor


def outside(extents: Tensor | None, x: Tensor) -> Tensor:
    """Returns a mask (N, 1, *) for ``x`` (N, C, *) that is true in the padding."""
    size = list(x.shape[2:])
    if extents is None:
        return x.new_zeros([x.shape[0], 1] + size, dtype=torch.bool)  # noqa: RUF005 (scripted)
    rank = len(size)
    limits = extents.reshape([extents.shape[0], rank] + [1] * rank)
    mask = torch.arange(size[-1], device=extents.device) >= limits[:, rank - 1 :]
    for dim in range(rank - 1):
        places = torch.arange(size[dim], device=extents.device).view([-1] + [1] * (rank - 1 - dim))
        mask = mask | (places >= limits[:, dim : dim + 1])
    return mask


def zero_outside(x: Tensor, extents: Tensor | None) -> Tensor:
    """Returns ``x`` (N, C, *) with zeros in the padding, in the same layout."""
    if extents is None:
        return x
    return x.clone().masked_fill_(outside(extents, x), 0)


def at_stride(extents: Tensor | None, stride: int) -> Tensor | None:
    """Returns the extents after a conv or pool of this stride with "same" padding."""
    if extents is None or stride == 1:
        return extents
    return torch.div(extents + (stride - 1), stride, rounding_mode="floor")
