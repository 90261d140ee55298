"""Takes a bounded set of samples from the caller's batches, and finds out how the model takes them."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import InputError

Forward = Callable[[nn.Module, Any], Any]

# Activations grow with the input, so these two bound the memory whatever the size of a sample.
VALUES_PER_SAMPLE = 3 * 224 * 224
_SAMPLES_PER_CHUNK = 8
_HELD_OUT_SHARE = 0.1


@dataclass
class Chunk:
    """A few samples, and how to run a model on them."""

    batch: Any
    samples: int
    forward: Forward
    device: torch.device

    def run(self, model: nn.Module) -> Any:
        # A copy, since the model may change its input.
        return self.forward(model, map_tensors(lambda x: x.to(self.device, copy=True), self.batch))

    @property
    def values(self) -> int:
        return sum(tensor.numel() for tensor in tensors_in(self.batch))


def gather_chunks(
    model: nn.Module, batches: Iterable[Any], forward: Forward | None, max_samples: int
) -> list[Chunk]:
    """The first samples, in small chunks unless ``forward`` takes the batches. Later ones are never read."""
    if isinstance(batches, Tensor | Mapping):
        raise InputError(
            "batches is one batch: pass an iterable of batches, such as tensor.split(8)"
        )
    device = next(iter(model.state_dict().values())).device
    chunks: list[Chunk] = []
    select = None
    for index, given in enumerate(batches):
        batch = map_tensors(lambda x: x.detach().float() if x.is_floating_point() else x, given)
        if forward is not None:
            pieces = [
                Chunk(batch, len(batch) if _lists_samples(batch) else _rows(batch), forward, device)
            ]
        else:
            select = select or _convention(model, batch, device)
            pieces = list(_split(select(batch), device))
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
    """Those to fit on, and those to judge the result on, from all over the data."""
    if len(chunks) == 1 and chunks[0].forward is _call:
        chunks = list(_split(chunks[0].batch, chunks[0].device, most=1))
    if len(chunks) < 2:
        raise InputError(
            "some samples are held out to check the result, so give at least two batches"
        )
    step = min(round(1 / _HELD_OUT_SHARE), len(chunks))
    return [c for place, c in enumerate(chunks, 1) if place % step], chunks[step - 1 :: step]


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, Mapping):
        return {key: map_tensors(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_tensors(change, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def tensors_in(value: Any) -> list[Tensor]:
    """However they are nested."""
    found: list[Tensor] = []
    map_tensors(lambda tensor: found.append(tensor) or tensor, value)  # type: ignore[func-returns-value]
    return found


_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def _call(model: nn.Module, arguments: _Arguments) -> Any:
    return model(*arguments[0], **arguments[1])


def _convention(model: nn.Module, batch: Any, device: torch.device) -> Callable[[Any], _Arguments]:
    """The first way of passing this batch that the model accepts."""
    parameters = inspect.signature(model.forward).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    required, names = sum(p.default is p.empty for p in named), {p.name for p in named}
    ways: list[Callable[[Any], _Arguments]] = [lambda whole: ((whole,), {})]
    if isinstance(batch, Mapping):
        if names & batch.keys():
            ways.insert(0, lambda own: ((), {key: own[key] for key in own if key in names}))
        # An image beside its label. With a mask or a second image, either could be the input.
        images = [
            key
            for key, x in batch.items()
            if isinstance(x, Tensor) and x.is_floating_point() and x.ndim > 2
        ]
        images = (
            images
            if len(images) == 1
            else [key for key in images if key in ("image", "images", "pixel_values")]
        )
        ways += [lambda own: ((own[images[0]],), {})] * (len(images) == 1)
    elif isinstance(batch, list | tuple):
        ways.append(lambda own: (tuple(own[: max(required, 1)]), {}))
    for way in ways:
        try:
            next(_split(way(batch), device)).run(model)
            return way
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # The user's model may raise anything.
            failure = error
    raise InputError(
        f"the model does not run on the first batch ({failure!r:.300}). Give preprocessed batches, or say "
        "how to call it, as in forward=lambda model, batch: model(batch['image'], batch['time'])"
    ) from failure


def _lists_samples(batch: Any) -> bool:
    """Whether it is a list of unbatched images, or of detectron2's inputs."""
    return isinstance(batch, list | tuple) and all(
        isinstance(x, Mapping) or getattr(x, "ndim", 0) == 3 for x in batch
    )


def _rows(batch: Any) -> int:
    return next((len(x) for x in tensors_in(batch) if x.ndim), 1)


def _split(
    arguments: _Arguments, device: torch.device, most: int = _SAMPLES_PER_CHUNK
) -> Iterator[Chunk]:
    positional, tensors = arguments[0], tensors_in(arguments)
    first: Any = positional[0] if len(positional) == 1 else None
    if _lists_samples(first):  # Their sizes differ, so each goes alone.
        yield from (Chunk((([sample],), {}), 1, _call, device) for sample in first)
        return
    count = _rows(tensors)
    if any(x.ndim and len(x) != count for x in tensors):
        yield Chunk(arguments, count, _call, device)
        return
    values = max(sum(x.numel() for x in tensors) // max(count, 1), VALUES_PER_SAMPLE)
    size = max(min(_SAMPLES_PER_CHUNK * VALUES_PER_SAMPLE // values, most), 1)
    for start in range(0, count, size):
        rows = slice(start, start + size)
        piece = map_tensors(lambda x: x[rows].clone() if x.ndim else x, arguments)  # noqa: B023
        yield Chunk(piece, min(size, count - start), _call, device)
