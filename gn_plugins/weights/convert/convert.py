"""The conversion from start to end."""

import itertools
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from typing import Any, cast

import torch
from torch import Tensor, nn

from ...errors import InputError, capped
from .lockstep import layer_inputs
from .memory import release_freed_memory
from .norms import FixedNorm, check_convertible, choose_groups, copy_with_norms, make_group_norm
from .refit import positions_to_keep
from .samples import float_tensors, gather_chunks
from .structure import Conv, Site, Stream, find_structure
from .student import Student
from .teacher import measure_teacher

_FEW_SAMPLES = 32
_POOR_CORRELATION = 0.5


def convert_to_group_norm(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    num_groups: int = 32,
    max_samples: int = 300,
    progress: Callable[[int, int], None] | None = None,
) -> nn.Module:
    """A copy of ``model`` with GN in place of BN, fitted to behave like it on ``batches``.

    ``batches`` yields preprocessed inputs, or (input, label) pairs. Only the first ``max_samples``
    samples are read, and fewer if they are larger than 3x224x224. A layer that ``num_groups`` does
    not divide gets a smaller count that does. ``progress`` is called with (done, total).

    The copy has the same parameter names, dtype and training mode, but its convs are rescaled and
    their inner channels reordered. The result is deterministic, and ``model`` is left untouched.
    A warning is raised if the copy follows the original poorly.
    """
    if num_groups < 1 or max_samples < 1:
        raise InputError(f"num_groups and max_samples must be positive, not {num_groups} and {max_samples}")
    check_convertible(model)
    like = next(t for t in itertools.chain(model.parameters(), model.buffers()) if t.is_floating_point())
    # A DataLoader draws from the global generator even when it does not shuffle.
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.no_grad():
        chunks = gather_chunks(batches, max_samples, like.device)
        teacher = copy_with_norms(model, lambda _, layer: FixedNorm(layer)).requires_grad_()
        sites, streams = find_structure(teacher, chunks[0][:1])
        teacher.requires_grad_(False)
        positions = {site.norm: site.positions for site in sites}

        def make_norm(name: str, layer: Any) -> nn.Module:
            groups = choose_groups(len(layer.running_mean), num_groups, positions.get(name))
            return make_group_norm(layer, groups)

        converted = copy_with_norms(model, make_norm)
        _fit(converted, teacher, sites, streams, chunks, progress)
        _check(converted, teacher, sites, chunks)
    for name, layer in model.named_modules():
        converted.get_submodule(name).training = layer.training
    return converted.to(like.dtype)


def _fit(
    converted: nn.Module,
    teacher: nn.Module,
    sites: Sequence[Site],
    streams: Sequence[Stream],
    chunks: Sequence[Tensor],
    progress: Callable[[int, int], None] | None,
) -> None:
    done = itertools.count(1)

    def tick() -> None:
        release_freed_memory()
        if progress is not None:
            progress(next(done), len(chunks) + len(sites))

    samples = sum(len(chunk) for chunk in chunks)
    layers = [converted.get_submodule(site.conv or site.norm) for site in sites]
    kept_positions = {
        site.norm: positions_to_keep(layer, samples, site.positions) if isinstance(layer, Conv) else 0
        for site, layer in zip(sites, layers, strict=True)
    }
    targets, outputs = measure_teacher(teacher, chunks, kept_positions, tick)
    student = Student(converted, streams, targets)
    with closing(layer_inputs(converted, layers, chunks)) as all_inputs:
        for site, inputs in zip(sites, all_inputs, strict=True):
            bn_scale = cast(FixedNorm, teacher.get_submodule(site.norm)).affine.scale
            student.fit(site, inputs, bn_scale, outputs.pop(site.norm))
            tick()


def _check(converted: nn.Module, teacher: nn.Module, sites: Sequence[Site], chunks: Sequence[Tensor]) -> None:
    ours, theirs = (_varying_part(net(chunks[0].clone())) for net in (converted, teacher))
    if not (ours.isfinite().all() and all(tensor.isfinite().all() for tensor in converted.parameters())):
        raise InputError("the conversion gave NaN or infinite values: check the weights and preprocessing")
    doubts = []
    correlation = float(torch.cosine_similarity(ours, theirs, dim=0, eps=1e-30))
    if correlation < _POOR_CORRELATION:
        doubts.append(f"its outputs correlate only {correlation:.2f} with the original's")
    if (samples := sum(len(chunk) for chunk in chunks)) < _FEW_SAMPLES:
        doubts.append(f"it was fitted on only {samples} samples")
    norms = {name for name, layer in teacher.named_modules() if isinstance(layer, FixedNorm)}
    if idle := sorted(norms - {site.norm for site in sites}):
        doubts.append(f"{capped(idle)} did not run in eval mode and could not be fitted")
    if doubts:
        warnings.warn(f"the GN model may be poor: {'; '.join(doubts)}", stacklevel=3)


def _varying_part(output: Any) -> Tensor:
    """The output less what all samples share, which even a broken model would get right."""
    tensors = [torch.atleast_1d(tensor).double() for tensor in float_tensors(output)]
    return torch.cat([(x - x.mean(0) if len(x) > 1 else x).ravel() for x in tensors])
