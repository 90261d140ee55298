"""GN with extents from torch's elementwise ops, on any device, with launch.py's three functions.

It serves wherever the kernels do not, and is what they are checked against. It works in place, so
that it holds at most one temporary map, and reads nothing back from a GPU. Maps are viewed as
(N, groups, channels of a group, positions), which either layout allows.
"""

import torch
from torch import Tensor

from .extents import outside

_gated = torch.ops.aten.threshold_backward.default.op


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
    shape = (x.shape[0], groups, x.shape[1] // groups, -1)
    padding = outside(extents, x).flatten(2)[:, None]
    count = (~padding).sum(3, keepdim=True).clamp_(min=1) * shape[2]
    y = x.to(torch.promote_types(x.dtype, torch.float32), copy=True)
    work = y.view(shape).masked_fill_(padding, 0)
    mean = work.sum(3, keepdim=True).sum(2, keepdim=True) / count
    squares = (
        work.sub_(mean).masked_fill_(padding, 0).square_().sum(3, keepdim=True).sum(2, keepdim=True)
    )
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
    padding = outside(extents, x).flatten(2)[:, None]
    return _write(
        torch.empty_like(x, dtype=stats.dtype), x, gamma, beta, residual, stats, relu, padding
    )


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
    shape = (x.shape[0], stats.shape[1], x.shape[1] // stats.shape[1], -1)
    padding = outside(extents, x).flatten(2)[:, None]
    count = (~padding).sum(3, keepdim=True).clamp_(min=1) * shape[2]
    dx = torch.empty_like(x, dtype=stats.dtype)
    if relu:  # The padding's gate is closed.
        gated = _gated(
            dy, _write(dx, x, gamma, beta, None, stats, False, padding) if y is None else y, 0
        )
        upstream = gated.view(shape)
    else:
        upstream = dy.clone().view(shape).masked_fill_(padding, 0)
    mean, rstd = stats[..., None, None].unbind(2)
    work, weights = dx.view(shape), gamma.view(shape[1], -1, 1)

    torch.sub(x.view(shape), mean, out=work)
    dgamma = work.masked_fill_(padding, 0).mul_(upstream).sum(3, keepdim=True) * rstd
    dbeta = upstream.sum(3, keepdim=True, dtype=stats.dtype)
    plain = (dbeta * weights).sum(2, keepdim=True) * rstd / -count
    weighted = (dgamma * weights).sum(2, keepdim=True) * rstd * rstd / -count
    torch.sub(x.view(shape), mean, out=work)
    work.mul_(weighted).add_(plain).addcmul_(upstream, weights * rstd).masked_fill_(padding, 0)
    gradients = [
        dx.to(x.dtype),
        dgamma.sum(0).flatten().to(gamma.dtype),
        dbeta.sum(0).flatten().to(beta.dtype),
    ]
    return gradients if y is None else [*gradients, gated]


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
    shape = (x.shape[0], stats.shape[1], x.shape[1] // stats.shape[1], -1)
    mean, rstd = stats[..., None, None].unbind(2)
    work = torch.sub(x.view(shape), mean, out=y.view(shape))
    work.mul_(rstd * gamma.view(shape[1], -1, 1)).add_(beta.view(shape[1], -1, 1))
    if residual is not None:
        y += residual
    work.masked_fill_(padding, 0)
    return (y.relu_() if relu else y).to(x.dtype)
