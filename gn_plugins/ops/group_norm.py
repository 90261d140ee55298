"""Group Normalization with an optional residual and ReLU."""

import torch
from torch import Tensor


def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    residual: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    """``relu(GN(x) + residual)`` for ``x`` of shape (N, C, *). Statistics are in at least fp32."""
    if x.device.type == "cpu":
        # torch's CPU kernel for channels_last loses the variance when the mean is large.
        x = x.contiguous()
    # F.group_norm would refuse a group of one value, which is well defined: it gives beta.
    y = torch.group_norm(x, num_groups, weight, bias, eps)
    if residual is not None:
        y = y + residual
    return y.relu_() if relu else y
