"""GN, residual and ReLU as torch's own differentiable ops. Without extents, with torch's own results."""

import torch
from torch import Tensor

from .extents import outside


def plain_group_norm(
    x: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    residual: Tensor | None,
    groups: int,
    eps: float,
    relu: bool,
    extents: Tensor | None = None,
) -> Tensor:
    if extents is not None:
        padding = outside(extents, x)
        y = _within(x, gamma, beta, padding, groups, eps)
        y = (y if residual is None else y + residual).masked_fill(padding, 0)
        return y.relu() if relu else y
    if x.is_cpu:
        # torch's CPU kernel for channels_last loses the variance when the mean is large.
        x = x.contiguous()
    # F.group_norm would refuse a group of one value, which is well defined: it gives beta.
    y = torch.group_norm(x, groups, gamma, beta, eps)
    if residual is not None:
        y = (
            y.add_(residual)
            if residual.shape == y.shape and residual.dtype == y.dtype
            else y + residual
        )
    return y.relu_() if relu else y


def _within(
    x: Tensor, gamma: Tensor | None, beta: Tensor | None, padding: Tensor, groups: int, eps: float
) -> Tensor:
    ignored = padding.flatten(2)[:, :, None]
    values = x.to(torch.promote_types(x.dtype, torch.float32)).flatten(2).unflatten(1, [groups, -1])
    count = ((~ignored).sum([2, 3], keepdim=True) * values.shape[2]).clamp(min=1)
    mean = values.masked_fill(ignored, 0).sum([2, 3], keepdim=True) / count
    centred = (values - mean).masked_fill(ignored, 0)
    y = (centred * (centred.square().sum([2, 3], keepdim=True) / count + eps).rsqrt()).flatten(1, 2)
    if gamma is not None:
        y = y * gamma[:, None]
    if beta is not None:
        y = y + beta[:, None]
    return y.reshape(x.shape).to(x.dtype)
