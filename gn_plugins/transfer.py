"""Copies to a GPU that do not make the host wait for it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A tensor, array or list on ``device``. An ordinary copy would wait for all the work before it."""
    tensor = torch.as_tensor(values, dtype=dtype)
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)


def upload_stack(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Tensors that a loader has pinned are stacked on the device, which spares the host a copy."""
    if device.type == "cuda" and tensors[0].is_pinned():
        return torch.stack([tensor.to(device, non_blocking=True) for tensor in tensors])
    return upload(torch.stack(list(tensors)), device)
