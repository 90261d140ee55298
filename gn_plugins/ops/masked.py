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
    padding = outside(extents, x)
    y = x.to(stats_dtype(x), copy=True).masked_fill_(padding, 0)
    # (N, groups, channels of a group, positions), which either layout allows.
    work = y.view(x.shape[0], groups, x.shape[1] // groups, -1)
    count = (~padding).flatten(1).sum(1).clamp_(min=1).view(-1, 1, 1, 1) * work.shape[2]
    mean = work.sum(3, keepdim=True).sum(2, keepdim=True) / count
    work.sub_(mean)
    y.masked_fill_(padding, 0).square_()
    squares = work.sum(3, keepdim=True).sum(2, keepdim=True)
    stats = torch.cat([mean, (squares / count + eps).rsqrt_()], dim=3)[:, :, 0]
    return normalize(x, gamma, beta, residual, stats, relu, padding=padding, out=y), stats


def normalize(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    residual: Tensor | None,
    stats: Tensor,
    relu: bool,
    extents: Tensor | None = None,
    padding: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Returns ``forward``'s output again, from its ``stats``.

    A caller that has them at hand gives the ``padding`` mask, and a map ``out`` to work in.
    """
    if padding is None:
        padding = outside(extents, x)
    if out is None:
        out = torch.empty_like(x, dtype=stats.dtype)
    groups = stats.shape[1]
    mean, rstd = stats[..., None, None].unbind(2)
    work = out.view(x.shape[0], groups, x.shape[1] // groups, -1)
    torch.sub(x.view_as(work), mean, out=work)
    work.mul_(rstd * gamma.view(groups, -1, 1)).add_(beta.view(groups, -1, 1))
    if residual is not None:
        out += residual
    out.masked_fill_(padding, 0)
    if relu:
        out.relu_()
    return out.to(x.dtype)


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
    padding = outside(extents, x)
    dx = torch.empty_like(x, dtype=stats.dtype)
    if relu:
        # The output is zero in the padding, so no gradient passes there.
        gate = y
        if gate is None:
            gate = normalize(x, gamma, beta, None, stats, False, padding=padding, out=dx)
        gated = _relu_backward(dy, gate, 0)
    else:
        gated = dy.clone().masked_fill_(padding, 0)
    mean, rstd = stats[..., None, None].unbind(2)
    work = dx.view(x.shape[0], groups, x.shape[1] // groups, -1)
    upstream = gated.view_as(work)
    padding = padding.flatten(2)[:, None]
    count = (~padding).sum(3, keepdim=True).clamp_(min=1) * work.shape[2]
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
