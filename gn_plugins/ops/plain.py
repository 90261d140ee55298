"""GN, residual and ReLU as torch's own ops, with torch's own results."""

import torch
from torch import Tensor


def plain_group_norm(
    x: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    residual: Tensor | None,
    groups: int,
    eps: float,
    relu: bool,
) -> Tensor:
    if x.device.type == "cpu":
        # torch's CPU kernel for channels_last loses the variance when the mean is large.
        x = x.contiguous()
    # F.group_norm would refuse a group of one value, which is well defined: it gives beta.
    y = torch.group_norm(x, groups, gamma, beta, eps)
    if residual is not None:
        y = y.add_(residual) if residual.shape == y.shape and residual.dtype == y.dtype else y + residual
    return y.relu_() if relu else y
