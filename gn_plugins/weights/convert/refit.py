"""Refitting a conv by ridge regression, to undo errors made in earlier layers."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from .structure import Conv
from .teacher import pick_positions

# With fewer rows for each weight than this, the fit learns the samples by heart.
_ROWS_PER_WEIGHT = 30
_MIN_ROWS, _MAX_ROWS = 16_000, 40_000
_RIDGE = 0.1


def positions_to_keep(conv: Conv, samples: int, positions: int) -> int:
    """How many places in each sample a refit of ``conv`` needs, or 0 if it should not be refitted."""
    rows = _ROWS_PER_WEIGHT * conv.weight[0].numel()
    if conv.groups > 1 or rows > min(samples * positions, _MAX_ROWS):
        return 0
    return math.ceil(max(rows, _MIN_ROWS) / samples)


def refit_filters(
    conv: Conv, prior: Tensor, inputs: Sequence[Tensor], wanted: Sequence[Tensor]
) -> Tensor:
    """Filters near ``prior`` that map ``inputs`` to ``wanted``, up to a constant for each channel."""
    filters = prior.flatten(1)
    width = filters.shape[1]
    gram, cross = filters.new_zeros(width, width), torch.zeros_like(filters.T)
    for index, (x, y) in enumerate(zip(inputs, wanted, strict=True)):
        rows = sample_patches(conv, x, y.shape[2], index)
        rows = rows - rows.mean(0)
        gram.addmm_(rows.T, rows)
        cross.addmm_(rows.T, y.transpose(1, 2).flatten(0, 1).float())
    errors = cross - gram @ filters.T
    diagonal = gram.diagonal()
    diagonal += _RIDGE * (diagonal + diagonal.mean()) / 2 + 1e-12
    return prior + torch.cholesky_solve(errors, torch.linalg.cholesky(gram)).T.reshape(prior.shape)


def sample_patches(conv: Conv, x: Tensor, count: int, chunk_index: int) -> Tensor:
    """What the filters see at the places that ``pick_positions`` names: a row for each sample and place."""
    if any(conv._reversed_padding_repeated_twice):
        mode = "constant" if conv.padding_mode == "zeros" else conv.padding_mode
        x = F.pad(x, conv._reversed_padding_repeated_twice, mode)
    corners = taps = torch.zeros(1, dtype=torch.long)
    for size, kernel, stride, dilation in zip(
        x.shape[2:], conv.kernel_size, conv.stride, conv.dilation, strict=True
    ):
        corners = (
            corners[:, None] * size + torch.arange(0, size - dilation * (kernel - 1), stride)
        ).ravel()
        taps = (taps[:, None] * size + torch.arange(kernel) * dilation).ravel()
    corners = corners[pick_positions(len(corners), count, chunk_index)]
    patches = x.flatten(2)[:, :, taps[:, None] + corners]
    return patches.flatten(1, 2).transpose(1, 2).flatten(0, 1)
