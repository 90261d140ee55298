"""The conversion from start to end."""

import copy
import itertools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any, cast

import torch
from torch import Tensor, nn

from ...errors import InputError, PoorConversion, capped
from ...layers.group_norm import wide_groups
from .anchored import fit_anchored
from .lockstep import layer_inputs
from .memory import release_freed_memory
from .norms import (
    FixedNorm,
    check_convertible,
    copy_with_norms,
    fitting_groups,
    like,
    make_group_norm,
)
from .outputs import agreement, find_parts
from .refit import positions_to_keep
from .samples import VALUES_PER_SAMPLE, Chunk, Forward, gather_chunks, hold_out
from .sensitivity import match_sensitivities
from .structure import Conv, Site, Stream, find_structure
from .student import Student
from .teacher import Target, measure_teacher

MIN_AGREEMENT = 0.8
_FEW_SAMPLES = 32


def convert_to_group_norm(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    num_groups: int | None = None,
    forward: Forward | None = None,
    max_samples: int = 300,
    min_agreement: float = MIN_AGREEMENT,
    progress: Callable[[int, int], None] | None = None,
) -> nn.Module:
    """Returns a copy of ``model`` with ``nn.GroupNorm`` in place of BN, fitted to match it on ``batches``.

    The copy has the dtype, device and training mode of ``model``, which is left untouched. Its attribute
    ``gn_agreement`` is the share of the variance of the original's outputs that it reproduces, on a tenth
    of the samples that is kept out of the fit. The result is deterministic.

    Args:
        model: Any module with BN, frozen BN, SyncBN or layers that fuse BN with an activation.
        batches: Preprocessed inputs: tensors, (input, label) pairs, dicts, lists of images, or tuples with
            a value for each argument that ``model.forward`` requires.
        num_groups: By default each layer gets groups of at least 256 channels, and its conv gets a bias.
            With a count, every layer that it divides gets that count, and no parameter is added. That is
            slower and less faithful.
        forward: Takes a model and a batch and returns the model's output, for batches of any other form.
        max_samples: Later batches are not read.
        min_agreement: Below this, ``PoorConversion`` is raised.
        progress: Is called with the work done and its total.
    """
    if (num_groups is not None and num_groups < 1) or max_samples < 1:
        raise InputError(
            f"num_groups and max_samples must be positive, not {num_groups} and {max_samples}"
        )
    check_convertible(model)
    # A DataLoader draws from the global generator even when it does not shuffle.
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.no_grad():
        original = copy.deepcopy(model).float().eval()
        chunks = gather_chunks(original, batches, forward, max_samples)
        chunks, held_out = hold_out(chunks)
        teacher = copy_with_norms(model, lambda _, layer: FixedNorm(layer)).requires_grad_()
        parts = find_parts(teacher, chunks[:2])
        sites, streams = find_structure(teacher, chunks[:2], parts)
        teacher.requires_grad_(False)
        by_norm = {site.norm: site for site in sites}

        def make_norm(name: str, layer: Any) -> nn.Module:
            channels, site = layer.running_mean.numel(), by_norm.get(name)
            if num_groups is None:
                return make_group_norm(
                    layer, wide_groups(channels), has_before=bool(site and not site.conv)
                )
            return make_group_norm(
                layer, fitting_groups(channels, num_groups, site.positions if site else None)
            )

        converted = copy_with_norms(model, make_norm)
        if num_groups is not None:
            chunks = _within_memory(chunks, max_samples)
        done = itertools.count(1)

        def tick() -> None:
            release_freed_memory()
            if progress is not None:
                progress(next(done), len(chunks) + len(sites))

        kept = {} if num_groups is None else _kept_positions(converted, sites, chunks, parts)
        targets, outputs, sensitivities = measure_teacher(teacher, chunks, parts, sites, kept, tick)
        if num_groups is None:
            for site in sites:
                fit_anchored(
                    converted,
                    cast(FixedNorm, teacher.get_submodule(site.norm)),
                    site,
                    targets[site.norm],
                )
                tick()
        else:
            _fit_in_turn(converted, teacher, sites, streams, chunks, targets, outputs, tick)
        match_sensitivities(converted, chunks, parts, sensitivities)
        if not all(tensor.isfinite().all() for tensor in converted.parameters()):
            raise InputError(
                "the conversion gave NaN or infinite values: check the weights and preprocessing"
            )
        # Not against the teacher, which would share any mistake in reading the model's layers.
        found = agreement(converted, original, held_out, parts)
    _judge(found, min_agreement, teacher, sites, sum(chunk.samples for chunk in chunks), num_groups)
    converted.gn_agreement = found  # type: ignore[assignment]
    return like(model, converted)


def _within_memory(chunks: Sequence[Chunk], max_samples: int) -> list[Chunk]:
    """Fitting in turn holds one layer's activations for all the samples."""
    totals = itertools.accumulate((chunk.values for chunk in chunks), initial=0)
    return [
        chunk
        for chunk, before in zip(chunks, totals, strict=False)
        if before < max_samples * VALUES_PER_SAMPLE
    ]


def _kept_positions(
    model: nn.Module, sites: Sequence[Site], chunks: Sequence[Chunk], parts: Sequence[str]
) -> dict[str, int]:
    if repeated := [site.norm for site in sites if site.calls > 1]:
        raise InputError(
            f"{repeated[0]} runs more than once in a forward pass. Leave out num_groups."
        )
    if len(parts) > 1:
        raise InputError(
            f"{parts[-1]} may run on regions that the model selects. Leave out num_groups."
        )
    samples = sum(chunk.samples for chunk in chunks)
    convs = {site: model.get_submodule(site.conv) for site in sites if site.conv}
    return {
        site.norm: positions_to_keep(cast(Conv, conv), samples, site.positions)
        for site, conv in convs.items()
    }


def _fit_in_turn(
    converted: nn.Module,
    teacher: nn.Module,
    sites: Sequence[Site],
    streams: Sequence[Stream],
    chunks: Sequence[Chunk],
    targets: Mapping[str, Target],
    outputs: dict[str, list[Tensor]],
    tick: Callable[[], None],
) -> None:
    """Small groups lose much, so each layer is fitted on what the copy's earlier layers really give it."""
    layers = [converted.get_submodule(site.conv or site.norm) for site in sites]
    student = Student(converted, streams, targets)
    with closing(layer_inputs(converted, layers, chunks)) as all_inputs:
        for site, inputs in zip(sites, all_inputs, strict=True):
            bn_scale = cast(FixedNorm, teacher.get_submodule(site.norm)).affine.scale
            student.fit(site, inputs, bn_scale, outputs.pop(site.norm))
            tick()


def _judge(
    found: float,
    floor: float,
    teacher: nn.Module,
    sites: Sequence[Site],
    samples: int,
    num_groups: int | None,
) -> None:
    norms = {name for name, layer in teacher.named_modules() if isinstance(layer, FixedNorm)}
    if idle := sorted(norms - {site.norm for site in sites}):
        message = f"{capped(idle)} did not run in eval mode, and became GN without being fitted"
        warnings.warn(message, stacklevel=3)
    if found < floor:
        fixed = ["leave the group count to the conversion"] * (num_groups is not None)
        more = [f"give about 300 samples, and not {samples}"] * (samples < 200)
        raise PoorConversion(
            found, floor, [*fixed, *more, "check that the samples are prepared as in training"]
        )
    if samples < _FEW_SAMPLES:
        warnings.warn(
            f"the GN model was fitted on only {samples} samples, and judged on fewer", stacklevel=3
        )
