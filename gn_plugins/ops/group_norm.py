"""Group Normalization with an optional residual, ReLU and padded input."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

# For each sample, the size of the real content; the rest of its map is padding.
Extents = Sequence[Sequence[int]]


def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    relu: bool = False,
    extents: Extents | None = None,
) -> Tensor:
    """``relu(GN(x) + residual)`` for ``x`` of shape (N, C, *).

    With ``extents``, each sample is normalised over its own content and its padding comes out as
    zero, which is what the next convolution would see around the sample alone.
    """
    if extents is None or all(tuple(extent) == x.shape[2:] for extent in extents):
        y = _normalize(x, num_groups, weight, bias, eps)
    else:
        y = torch.cat(
            [
                _pad_to(_normalize(_crop(sample, extent), num_groups, weight, bias, eps), x.shape[2:])
                for sample, extent in zip(x.split(1), extents, strict=True)
            ]
        )
    # In place is safe: the backward pass of the norm needs its input, not its output.
    if residual is not None:
        y = y.add_(residual) if y.dtype == residual.dtype else y + residual
    return y.relu_() if relu else y


def _normalize(x: Tensor, num_groups: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    if x.device.type == "cpu":
        # torch's CPU kernel for channels_last loses the variance when the mean is large.
        x = x.contiguous()
    # F.group_norm would refuse a group of one value, which is well defined: it gives beta.
    return torch.group_norm(x, num_groups, weight, bias, eps)


def _crop(sample: Tensor, extent: Sequence[int]) -> Tensor:
    return sample[(..., *(slice(size) for size in extent))]


def _pad_to(sample: Tensor, shape: Sequence[int]) -> Tensor:
    missing = [full - size for full, size in zip(shape, sample.shape[2:], strict=True)]
    return F.pad(sample, [side for after in reversed(missing) for side in (0, after)])
