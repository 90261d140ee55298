"""Copies to a GPU that do not make the host wait for it."""

from collections.abc import Sequence

import torch
from torch import Tensor


def upload(values: object, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copies values to a device. An ordinary copy would wait for all the work queued before it.

    Args:
        values: a tensor, an array or a list.
        device: where to put them.
        dtype: the result's type. By default, that of ``values``.

    Returns:
        A tensor of the same shape on ``device``.
    """
    tensor = torch.as_tensor(values, dtype=dtype)
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)


def upload_stack(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Stacks tensors and uploads them. Pinned ones are stacked on the device, to spare a copy.

    Args:
        tensors: N tensors of one shape.
        device: where to put them.

    Returns:
        A tensor of shape (N, ...) on ``device``.
    """
    if device.type == "cuda" and tensors[0].is_pinned():
        return torch.stack([tensor.to(device, non_blocking=True) for tensor in tensors])
    return upload(torch.stack(list(tensors)), device)
