"""Pillow's bilinear resizing, for sizes that are known only when the graph runs."""

import torch
from torch import Tensor


def size_of(x: Tensor, axis: int) -> Tensor:
    """A length as a tensor, which a trace follows and does not freeze."""
    return torch.as_tensor(x.shape[axis])


def resized(pixels: Tensor, height: Tensor, width: Tensor) -> Tensor:
    """From uint8 (H, W, C) to float (C, height, width), rounded after each axis as Pillow does."""
    columns = _resampled(pixels.permute(1, 2, 0), width)  # (width, C, H)
    return _resampled(columns.permute(2, 1, 0), height).permute(1, 0, 2)


def _resampled(pixels: Tensor, length: Tensor) -> Tensor:
    """Along the first axis. The triangular filter widens when it shrinks."""
    before = size_of(pixels, 0)
    step = before.double()[None] / length  # The ONNX exporter would divide two scalars in fp32.
    reach = step.clamp(min=1)
    centres = (_arange(length).double() + 0.5) * step
    taps = (centres - reach + 0.5).floor().long()[:, None] + _arange((2 * reach).ceil().long()[0])
    weights = (1 - (taps.double() + 0.5 - centres[:, None]).abs() / reach).clamp(min=0)
    weights = weights * ((taps >= 0) & (taps < before))
    rows = pixels.flatten(1)[torch.minimum(taps.clamp(min=0), before - 1)].float()
    means = _rounded_means(weights / weights.sum(dim=1, keepdim=True), rows)
    return means.reshape(-1, *pixels.shape[1:])


def _rounded_means(weights: Tensor, rows: Tensor) -> Tensor:
    """Pillow's weights have 22 bits. Taken in two halves, their sums are exact in fp32."""
    fixed = (weights[:, None] * 2**22 + 0.5).floor().float() / 2048
    high = fixed.floor()
    sums = high @ rows + ((fixed - high) @ rows).floor()
    return (sums / 2048 + 0.5).floor()


def _arange(length: Tensor) -> Tensor:
    return torch.arange(length)  # type: ignore[call-overload]
