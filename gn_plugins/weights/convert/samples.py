"""Taking a bounded set of calibration samples from the caller's batches."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ...errors import InputError

# Activations grow with the input, so these two bound the memory whatever the size of a sample.
_VALUES_PER_SAMPLE = 3 * 224 * 224
_SAMPLES_PER_CHUNK = 8


def gather_chunks(batches: Iterable[Any], max_samples: int, device: torch.device) -> list[Tensor]:
    """The first samples, regrouped in small float32 batches. Later batches are never read."""
    chunks: list[list[Tensor]] = []
    unfilled: dict[torch.Size, list[Tensor]] = {}
    values = 0
    for count, sample in enumerate(_samples(batches), start=1):
        if sample.shape not in unfilled:
            chunks.append(unfilled.setdefault(sample.shape, []))
        chunk = unfilled[sample.shape]
        chunk.append(sample.to(device, torch.float32, copy=True))
        if len(chunk) * max(sample.numel(), _VALUES_PER_SAMPLE) >= _SAMPLES_PER_CHUNK * _VALUES_PER_SAMPLE:
            del unfilled[sample.shape]
        values += sample.numel()
        if count >= max_samples or values >= max_samples * _VALUES_PER_SAMPLE:
            break
    if not chunks:
        raise InputError("no calibration batches were given")
    return [torch.stack(chunk) for chunk in chunks]


def _samples(batches: Iterable[Any]) -> Iterator[Tensor]:
    if isinstance(batches, Tensor):
        raise InputError("batches is one tensor: pass an iterable of batches, such as tensor.split(8)")
    for index, batch in enumerate(batches):
        inputs = batch[0] if isinstance(batch, tuple | list) and batch else batch
        if not isinstance(inputs, Tensor) or not inputs.is_floating_point() or inputs.ndim < 2:
            raise InputError(
                f"batch {index} is neither a floating-point tensor of shape (N, C, *) "
                "nor a (tensor, label) pair"
            )
        if not inputs.isfinite().all():
            raise InputError(f"batch {index} holds NaN or infinite values")
        yield from inputs.detach()


def float_tensors(output: Any) -> list[Tensor]:
    """The floating-point tensors in a model's output, however they are nested."""
    if isinstance(output, Tensor):
        return [output] if output.is_floating_point() else []
    if isinstance(output, dict):
        output = list(output.values())
    if isinstance(output, tuple | list):
        return [tensor for item in output for tensor in float_tensors(item)]
    return []
