"""GN with extents from torch's elementwise ops, on any device.

It serves wherever the kernels do not, and is what they are checked against. It works in place, so
that it holds at most one temporary map, and reads nothing back from a GPU.

Every backend has the functions ``forward``, ``normalize`` and ``backward`` of this one. They take
dense maps (N, C, *) of one layout, ``gamma`` and ``beta`` of shape (C,), and ``stats`` of shape
(N, groups, 2), which holds each group's mean and 1/std.
"""

import torch
from torch import Tensor

from .extents import outside

_relu_backward = torch.ops.aten.threshold_backward.default.op


def stats_dtype(x: Tensor) -> torch.dtype:
    """Returns the dtype of ``x``, widened to at least fp32."""
    return torch.promote_types(x.dtype, torch.float32)


def forward(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    residual: Tensor | None,
    groups: int,
    eps: float,
    relu: bool,
    extents: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns ``relu(GN(x) + residual)`` and its ``stats``."""
    padding = _padding(extents, x)
    y = x.to(stats_dtype(x), copy=True)
    work = _grouped(y, groups).masked_fill_(padding, 0)
    count = _count(work, padding)
    mean = work.sum(3, keepdim=True).sum(2, keepdim=True) / count
    work.sub_(mean).masked_fill_(padding, 0).square_()
    squares = work.sum(3, keepdim=True).sum(2, keepdim=True)
    stats = torch.cat([mean, (squares / count + eps).rsqrt_()], dim=3)[:, :, 0]
    return _write(y, x, gamma, beta, residual, stats, relu, padding), stats


def normalize(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    residual: Tensor | None,
    stats: Tensor,
    relu: bool,
    extents: Tensor | None = None,
) -> Tensor:
    """Returns ``forward``'s output again, from its ``stats``."""
    y = torch.empty_like(x, dtype=stats.dtype)
    return _write(y, x, gamma, beta, residual, stats, relu, _padding(extents, x))


def backward(
    dy: Tensor,
    x: Tensor,
    y: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    stats: Tensor,
    relu: bool,
    extents: Tensor | None = None,
) -> list[Tensor]:
    """Returns the gradients of x, gamma and beta, given the output's gradient ``dy``.

    The output ``y`` is given only if a ReLU followed a residual, whose gradient then comes fourth.
    """
    groups = stats.shape[1]
    padding = _padding(extents, x)
    dx = torch.empty_like(x, dtype=stats.dtype)
    if relu:
        # The output is zero in the padding, so no gradient passes there.
        gate = y
        if gate is None:
            gate = _write(dx, x, gamma, beta, None, stats, False, padding)
        gated = _relu_backward(dy, gate, 0)
        upstream = _grouped(gated, groups)
    else:
        upstream = _grouped(dy.clone(), groups).masked_fill_(padding, 0)
    mean, rstd = stats[..., None, None].unbind(2)
    work = _grouped(dx, groups)
    count = _count(work, padding)
    weights = gamma.view(groups, -1, 1)

    torch.sub(x.view_as(work), mean, out=work)
    dgamma = work.masked_fill_(padding, 0).mul_(upstream).sum(3, keepdim=True) * rstd
    dbeta = upstream.sum(3, keepdim=True, dtype=stats.dtype)
    plain = (dbeta * weights).sum(2, keepdim=True) * rstd / -count
    weighted = (dgamma * weights).sum(2, keepdim=True) * rstd * rstd / -count
    torch.sub(x.view_as(work), mean, out=work)
    work.mul_(weighted).add_(plain).addcmul_(upstream, weights * rstd).masked_fill_(padding, 0)
    gradients = [
        dx.to(x.dtype),
        dgamma.sum(0).flatten().to(gamma.dtype),
        dbeta.sum(0).flatten().to(beta.dtype),
    ]
    if y is not None:
        gradients.append(gated)
    return gradients


def _grouped(x: Tensor, groups: int) -> Tensor:
    """A view (N, groups, channels of a group, positions), which either layout allows."""
    return x.view(x.shape[0], groups, x.shape[1] // groups, -1)


def _padding(extents: Tensor | None, x: Tensor) -> Tensor:
    return outside(extents, x).flatten(2)[:, None]


def _count(grouped: Tensor, padding: Tensor) -> Tensor:
    """The number of values in a group of each sample, as (N, 1, 1, 1)."""
    return (~padding).sum(3, keepdim=True).clamp_(min=1) * grouped.shape[2]


def _write(
    y: Tensor,
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    residual: Tensor | None,
    stats: Tensor,
    relu: bool,
    padding: Tensor,
) -> Tensor:
    """The output, worked out in ``y``, which has the statistics' dtype."""
    groups = stats.shape[1]
    mean, rstd = stats[..., None, None].unbind(2)
    work = torch.sub(_grouped(x, groups), mean, out=_grouped(y, groups))
    work.mul_(rstd * gamma.view(groups, -1, 1)).add_(beta.view(groups, -1, 1))
    if residual is not None:
        y += residual
    work.masked_fill_(padding, 0)
    if relu:
        y.relu_()
    return y.to(x.dtype)
