"""GN of channels_last input on a CPU, from torch's vectorised ops.

torch's own kernel for this layout takes the variance as E[x²] - E[x]² and loses it when the mean is
large. Here the values are centred first, a piece at a time so that no temporary leaves the cache.
The functions are those of masked.py, but take no extents.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from .masked import stats_dtype

_PIECE = 2**20  # values


def forward(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    residual: Tensor | None,
    groups: int,
    eps: float,
    relu: bool,
    extents: None = None,
) -> tuple[Tensor, Tensor]:
    stats = statistics(x, groups, eps)
    return normalize(x, gamma, beta, residual, stats, relu), stats


def statistics(x: Tensor, groups: int, eps: float) -> Tensor:
    """Returns each group's mean and 1/std, as (N, groups, 2)."""
    rows = _rows(x)
    samples, positions, channels = rows.shape
    sums = []
    for batch, span in _pieces(rows):
        piece = rows[batch, span].to(stats_dtype(x))
        # The mean of every 16th value is within four deviations of the true one: near enough.
        pivot = piece[:, ::16].mean(1, keepdim=True)
        centred = piece - pivot
        count = torch.full_like(pivot, piece.shape[1])
        sums.append(
            torch.cat([count, pivot, centred.sum(1, True), centred.square_().sum(1, True)], dim=1)
        )
    # The pieces are merged in float64, where E[x²] - E[x]² is safe.
    count, pivot, first, second = torch.cat(sums).double().view(samples, -1, 4, channels).unbind(2)
    total = torch.addcmul(first, pivot, count)
    moments = torch.stack([total, second.addcmul(pivot, total + first)]).sum(2)
    mean, square = moments.view(2, samples, groups, -1).mean(3) / positions
    rstd = ((square - mean * mean).clamp_(min=0) + eps).rsqrt_()
    return torch.stack([mean, rstd], dim=2).to(stats_dtype(x))


def normalize(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    residual: Tensor | None,
    stats: Tensor,
    relu: bool,
    extents: None = None,
    inplace: bool = False,
) -> Tensor:
    y = x if inplace else torch.empty_like(x)
    rows = _rows(x)
    out = _rows(y)
    scale, shift = _affine(stats, gamma, beta)
    for batch, span in _pieces(rows):
        target = out[batch, span]
        direct = target if target.dtype == scale.dtype else None
        piece = torch.addcmul(shift[batch], rows[batch, span], scale[batch], out=direct)
        if residual is not None:
            piece += _rows(residual)[batch, span]
        if relu:
            piece.relu_()
        if direct is None:
            target.copy_(piece)
    return y


def backward(
    dy: Tensor,
    x: Tensor,
    y: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    stats: Tensor,
    relu: bool,
    extents: None = None,
) -> list[Tensor]:
    dx = torch.empty_like(x)
    if y is not None:
        gated = torch.empty_like(x)
    elif relu:
        gated = dx  # With no residual to hand it to, the gradient before the ReLU waits here.
    else:
        gated = dy
    rows, upstream, before_relu, out = map(_rows, (x, dy, gated, dx))
    samples, positions, channels = rows.shape
    mean, rstd = _per_channel(stats, channels)
    scale, shift = _affine(stats, gamma, beta)

    sums = stats.new_zeros((samples, channels, 2))
    for batch, span in _pieces(rows):
        piece = rows[batch, span].to(stats.dtype)
        gradient = upstream[batch, span]
        if relu:
            if y is None:
                gate = torch.addcmul(shift[batch], piece, scale[batch])
            else:
                gate = _rows(y)[batch, span]
            gradient = torch.ops.aten.threshold_backward(gradient.to(gate.dtype), gate, 0)
            before_relu[batch, span] = gradient
        gradient = gradient.to(stats.dtype)
        sums[batch, :, 0] += gradient.sum(1)
        sums[batch, :, 1] += (piece - mean[batch]).mul_(gradient).sum(1)
    sums[..., 1] *= rstd[:, 0]
    means = (sums * gamma[:, None]).view(samples, stats.shape[1], -1, 2).mean(2) / -positions
    plain, weighted = _per_channel(means, channels)
    plain = plain * rstd
    weighted = weighted * rstd * rstd
    for batch, span in _pieces(rows):
        piece = torch.addcmul(plain[batch], rows[batch, span] - mean[batch], weighted[batch])
        torch.addcmul(piece, before_relu[batch, span], scale[batch], out=out[batch, span])
    gradients = [dx, sums[..., 1].sum(0).to(gamma.dtype), sums[..., 0].sum(0).to(beta.dtype)]
    if y is not None:
        gradients.append(gated)
    return gradients


def _rows(x: Tensor) -> Tensor:
    """A view of shape (N, positions, C)."""
    return x.flatten(2).transpose(1, 2)


def _pieces(rows: Tensor) -> Iterator[tuple[slice, slice]]:
    """Slices of samples and of positions that cover ``rows``."""
    samples, positions, channels = rows.shape
    batch_size = max(_PIECE // (positions * channels), 1)
    length = max(_PIECE // channels, 1)
    for first in range(0, samples, batch_size):
        for start in range(0, positions, length):
            yield slice(first, first + batch_size), slice(start, start + length)


def _per_channel(pairs: Tensor, channels: int) -> tuple[Tensor, ...]:
    """From (N, groups, 2) to two tensors of shape (N, 1, C)."""
    repeated = pairs.permute(2, 0, 1).repeat_interleave(channels // pairs.shape[1], dim=2)
    return repeated[:, :, None].unbind()


def _affine(stats: Tensor, gamma: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    mean, rstd = _per_channel(stats, len(gamma))
    scale = rstd * gamma
    return scale, beta - mean * scale
