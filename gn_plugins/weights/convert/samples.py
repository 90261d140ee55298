"""Takes a bounded set of samples from the caller's batches, and finds how the model takes them."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import InputError

# Takes a model and a batch, and returns the model's output.
Forward = Callable[[nn.Module, Any], Any]
# The positional and the keyword arguments of one call of a model.
Arguments = tuple[tuple, dict]

# Activations grow with the input, so these two bound the memory whatever the size of a sample.
VALUES_PER_SAMPLE = 3 * 224 * 224
_SAMPLES_PER_CHUNK = 8
_HOLD_OUT_EVERY = 10


def _call(model: nn.Module, arguments: Arguments) -> Any:
    return model(*arguments[0], **arguments[1])


@dataclass
class Chunk:
    """A few samples, and how to run a model on them."""

    batch: Any
    samples: int
    device: torch.device
    forward: Forward = _call

    def run(self, model: nn.Module) -> Any:
        # A copy, since the model may change its input.
        return self.forward(model, map_tensors(lambda x: x.to(self.device, copy=True), self.batch))

    def numel(self) -> int:
        return sum(tensor.numel() for tensor in tensors_in(self.batch))


def gather_chunks(
    model: nn.Module, batches: Iterable[Any], forward: Forward | None, max_samples: int
) -> list[Chunk]:
    """Returns the first ``max_samples`` samples. Later batches are never read.

    Batches are split into small chunks, unless they are meant for the caller's ``forward``.
    """
    if isinstance(batches, Tensor | Mapping):
        raise InputError(
            "batches is one batch: pass an iterable of batches, such as tensor.split(8)"
        )
    device = next(iter(model.state_dict().values())).device
    chunks = []
    to_arguments = None
    for index, batch in enumerate(batches):
        batch = map_tensors(lambda x: x.detach().float() if x.is_floating_point() else x, batch)
        if forward is None:
            to_arguments = to_arguments or _find_calling_convention(model, batch, device)
            pieces = list(_split(to_arguments(batch), device))
        else:
            samples = len(batch) if _is_sample_list(batch) else _batch_size(batch)
            pieces = [Chunk(batch, samples, device, forward)]
        for piece in pieces:
            if not all(x.isfinite().all() for x in tensors_in(piece.batch)):
                raise InputError(f"batch {index} holds NaN or infinite values")
            chunks.append(piece)
            if sum(chunk.samples for chunk in chunks) >= max_samples:
                return chunks
    if not chunks:
        raise InputError("no calibration batches were given")
    return chunks


def hold_out(chunks: list[Chunk]) -> tuple[list[Chunk], list[Chunk]]:
    """Returns the chunks to fit on, and the held-out ones, which come from all over the data."""
    if len(chunks) == 1 and chunks[0].forward is _call:
        chunks = list(_split(chunks[0].batch, chunks[0].device, max_size=1))
    if len(chunks) < 2:
        raise InputError(
            "some samples are held out to check the result, so give at least two batches"
        )
    step = min(_HOLD_OUT_EVERY, len(chunks))
    fitted = [chunk for number, chunk in enumerate(chunks, 1) if number % step]
    return fitted, chunks[step - 1 :: step]


def map_tensors(function: Callable[[Tensor], object], value: Any) -> Any:
    """Returns ``value`` with ``function`` applied to each tensor in its dicts, lists and tuples."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Mapping):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item) for item in value]
        if hasattr(value, "_fields"):  # A named tuple.
            return type(value)(*items)
        return type(value)(items)
    return value


def tensors_in(value: object) -> list[Tensor]:
    """Collects the tensors of a batch or of a model's output.

    Args:
        value: A tensor, or dicts, lists and tuples nested to any depth. Other objects are skipped.

    Returns:
        The tensors themselves, in the order in which they appear.
    """
    found: list[Tensor] = []
    map_tensors(found.append, value)
    return found


def _find_calling_convention(
    model: nn.Module, batch: object, device: torch.device
) -> Callable[[Any], Arguments]:
    """Returns a function from a batch to arguments: the first kind that the model accepts."""
    parameters = inspect.signature(model.forward).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    names = {p.name for p in named}
    conventions: list[Callable] = [lambda batch: ((batch,), {})]
    if isinstance(batch, Mapping):
        if names & batch.keys():
            conventions.insert(0, lambda batch: ((), {k: batch[k] for k in batch if k in names}))
        images = [
            key
            for key, x in batch.items()
            if isinstance(x, Tensor) and x.is_floating_point() and x.ndim > 2
        ]
        # With a mask or a second image, either could be the input.
        if len(images) > 1:
            images = [key for key in images if key in ("image", "images", "pixel_values")]
        if len(images) == 1:
            conventions.append(lambda batch: ((batch[images[0]],), {}))
    elif isinstance(batch, list | tuple):
        required = sum(p.default is p.empty for p in named) or 1
        conventions.append(lambda batch: (tuple(batch[:required]), {}))

    for convention in conventions:
        try:
            next(_split(convention(batch), device)).run(model)
            return convention
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # The user's model may raise anything.
            failure = error
    raise InputError(
        f"the model does not run on the first batch ({failure!r:.300}). Give preprocessed batches, "
        "or say how to call it, as in "
        "forward=lambda model, batch: model(batch['image'], batch['time'])"
    ) from failure


def _is_sample_list(batch: object) -> bool:
    """Whether ``batch`` is a list of unbatched images, or of detectron2's inputs."""
    return isinstance(batch, list | tuple) and all(
        isinstance(x, Mapping) or getattr(x, "ndim", 0) == 3 for x in batch
    )


def _batch_size(batch: object) -> int:
    return next((len(x) for x in tensors_in(batch) if x.ndim), 1)


def _split(
    arguments: Arguments, device: torch.device, max_size: int = _SAMPLES_PER_CHUNK
) -> Iterator[Chunk]:
    """Splits one call's arguments along the batch dimension, where they all have one."""
    positional = arguments[0]
    if len(positional) == 1 and _is_sample_list(positional[0]):
        for sample in positional[0]:  # Their sizes differ, so each goes alone.
            yield Chunk((([sample],), {}), 1, device)
        return
    tensors = tensors_in(arguments)
    count = _batch_size(tensors)
    if any(x.ndim and len(x) != count for x in tensors):
        yield Chunk(arguments, count, device)
        return
    sample_size = max(sum(x.numel() for x in tensors) // max(count, 1), VALUES_PER_SAMPLE)
    size = min(_SAMPLES_PER_CHUNK * VALUES_PER_SAMPLE // sample_size, max_size) or 1
    for start in range(0, count, size):
        piece = map_tensors(partial(_copy_rows, slice(start, start + size)), arguments)
        yield Chunk(piece, min(size, count - start), device)


def _copy_rows(rows: slice, x: Tensor) -> Tensor:
    return x[rows].clone() if x.ndim else x
