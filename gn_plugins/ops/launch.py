"""Chooses tiles for the Triton kernels and starts them. Tensors are dense and share one layout."""

import math
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from . import kernels

# (channels, positions, warps) of a tile, by whether channels come last.
_TILES = {False: (8, 256, 4), True: (64, 32, 4)}
_PROGRAMS_PER_PROCESSOR = 8
# One pass holds a whole group in registers: this many positions at most, in a tile of this many values.
_WHOLE_POSITIONS, _WHOLE_TILE = 256, 8192
_MERGE_BLOCK, _MERGE_CHANNELS = 1024, 8
_VECTOR = 8


class _Launch:
    """A kernel with its grid, sizes and constants. Called with its tensors."""

    def __init__(
        self, kernel: Any, programs: int, settings: dict[str, Any], warps: int = 4
    ) -> None:
        self.kernel, self.grid, self.warps = kernel, (programs, 1, 1), warps
        self.settings = [settings[name] for name in kernel.arg_names if name in settings]
        self.compiled: Any = None

    def __call__(self, *tensors: Tensor) -> None:
        if self.compiled is not None:
            self.compiled(*tensors, *self.settings)
        elif compiled := self.kernel[self.grid](*tensors, *self.settings, num_warps=self.warps):
            self.compiled = compiled[
                self.grid
            ]  # Triton's look-up takes longer than many of the kernels.


class _Plan:
    """The launches for one shape, layout and set of dtypes."""

    def __init__(
        self,
        shape: torch.Size,
        last: bool,
        groups: int,
        eps: float,
        add: bool,
        relu: bool,
        device: int,
        padded: bool = False,
    ) -> None:
        samples, channels, positions = shape[0], shape[1], math.prod(shape[2:])
        group = channels // groups
        whole_tile = _whole_tile(group, positions, last)
        self.whole = whole_tile is not None
        block, length, warps = whole_tile or _TILES[last]
        blocks, tiles = samples * cdiv(channels, block), cdiv(positions, length)
        span = cdiv(tiles, max(_processors(device) * _PROGRAMS_PER_PROCESSOR // blocks, 1))
        splits = cdiv(tiles, span)
        self.partials = samples * (2 * splits * channels + max(2 * groups, splits))

        settings = {
            "N": samples,
            "C": channels,
            "S": positions,
            "D": group,
            "splits": splits,
            "span": span,
        }
        settings |= {
            "LAST": last,
            "BC": block,
            "BS": length,
            "ADD": add,
            "RELU": relu,
            "GROUP": group,
        }
        settings |= {"ALIGN": 1 if (channels if last else positions) % _VECTOR else _VECTOR}
        rank = len(shape) - 2 if padded else 0
        settings |= {
            "RANK": rank,
            "H": shape[-2] if rank > 1 else 1,
            "W": shape[-1] if rank else positions,
        }
        # What tells one set of compiled kernels from another, dtypes apart.
        self.variant = (last, whole_tile, self.whole and group, settings["ALIGN"], add, relu, rank)
        every: dict[str, Any] = {**settings, "eps": eps, "BLOCK": _MERGE_BLOCK}

        def tiled(kernel: Any, **changes: Any) -> _Launch:
            return _Launch(kernel, blocks * splits, every | changes, warps)

        # Without a ReLU the residual's gradient is the output's, and with one the first pass gates it.
        gated = add and relu
        self.normalize = tiled(kernels.normalize)
        if self.whole:
            self.forward_whole = tiled(kernels.forward_whole)
            self.backward_whole = tiled(kernels.backward_whole, ADD=gated)
        else:
            self.partial_moments = tiled(kernels.partial_moments)
            self.merge_moments = _Launch(kernels.merge_moments, samples * groups, every)
            self.partial_gradients = tiled(kernels.partial_gradients, ADD=gated)
            self.input_gradient = tiled(kernels.input_gradient, RELU=relu and not add)
        first = 0 if self.whole else samples * groups
        self.merge_gradients = _Launch(
            kernels.merge_gradients,
            first + cdiv(channels, _MERGE_CHANNELS),
            every | {"group_programs": first, "BC": _MERGE_CHANNELS},
        )


def _whole_tile(group: int, positions: int, last: bool) -> tuple[int, int, int] | None:
    length = 64 if positions <= 64 else _WHOLE_POSITIONS
    if positions > length or group * length > _WHOLE_TILE or group != next_power_of_2(group):
        return None
    block = max(group, 32 if last else 2048 // length)
    return block, length, 8 if block * length > 4096 else 4


@cache
def _processors(device: int) -> int:
    # The interpreter runs on the CPU, whose index is -1.
    return torch.cuda.get_device_properties(device).multi_processor_count if device >= 0 else 2


@lru_cache(maxsize=8192)
def _cached_plan(dtypes: tuple[torch.dtype, ...], *description: Any) -> _Plan:
    return _Plan(*description)


def _plan(
    x: Tensor, gamma: Tensor, groups: int, eps: float, add: bool, relu: bool, extents: Tensor | None
) -> _Plan:
    last, dtypes = not x.is_contiguous(), (x.dtype, gamma.dtype)
    return _cached_plan(
        dtypes, x.shape, last, groups, eps, add, relu, x.get_device(), extents is not None
    )


def variant(
    x: Tensor, gamma: Tensor, groups: int, eps: float, add: bool, relu: bool, extents: Tensor | None
) -> tuple[Any, ...]:
    """Equal for two calls that run the same compiled kernels on the same device."""
    return (
        x.get_device(),
        x.dtype,
        gamma.dtype,
        _plan(x, gamma, groups, eps, add, relu, extents).variant,
    )


def _aligned(values: Tensor) -> Tensor:
    """A compiled launch assumes 16-byte alignment, which a slice may lack."""
    return values.clone() if values.data_ptr() % 16 else values


def forward(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    residual: Tensor | None,
    groups: int,
    eps: float,
    relu: bool,
    extents: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output, and (N, groups, 2) means and 1/stds."""
    plan = _plan(x, gamma, groups, eps, residual is not None, relu, extents)
    limits = gamma if extents is None else extents
    x, y = _aligned(x), torch.empty_like(x)
    added = x if residual is None else _aligned(residual)
    stats = x.new_empty((x.shape[0], groups, 2), dtype=torch.float32)
    with torch.cuda.device(x.get_device()):
        if plan.whole:
            plan.forward_whole(x, added, gamma, beta, stats, y, limits)
        else:
            partials = stats.new_empty(plan.partials)
            plan.partial_moments(x, partials, limits)
            plan.merge_moments(partials, stats)
            plan.normalize(x, added, gamma, beta, stats, y, limits)
    return y, stats


def normalize(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    residual: Tensor | None,
    stats: Tensor,
    relu: bool,
    extents: Tensor | None = None,
) -> Tensor:
    """``forward``'s output again, from its statistics."""
    plan = _plan(x, gamma, stats.shape[1], 0.0, residual is not None, relu, extents)
    limits = gamma if extents is None else extents
    x, y = _aligned(x), torch.empty_like(x)
    with torch.cuda.device(x.get_device()):
        plan.normalize(
            x, x if residual is None else _aligned(residual), gamma, beta, stats, y, limits
        )
    return y


def backward(
    dy: Tensor,
    x: Tensor,
    y: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    stats: Tensor,
    relu: bool,
    extents: Tensor | None = None,
) -> list[Tensor]:
    """The gradients of x, gamma and beta; and of the residual, if a ReLU followed one and ``y`` is given."""
    plan = _plan(x, gamma, stats.shape[1], 0.0, y is not None, relu, extents)
    limits = gamma if extents is None else extents
    x, dy = _aligned(x), _aligned(dy)
    dx, dgamma, dbeta = torch.empty_like(x), torch.empty_like(gamma), torch.empty_like(beta)
    gate, gated = (x, dy) if y is None else (y, torch.empty_like(x))
    partials = stats.new_empty(plan.partials)
    with torch.cuda.device(x.get_device()):
        if plan.whole:
            plan.backward_whole(dy, x, gate, gamma, beta, stats, partials, gated, dx, limits)
            plan.merge_gradients(partials, gamma, dgamma, dbeta, limits)
        else:
            plan.partial_gradients(dy, x, gate, gamma, beta, stats, partials, gated, limits)
            plan.merge_gradients(partials, gamma, dgamma, dbeta, limits)
            plan.input_gradient(gated, x, gamma, beta, stats, partials, dx, limits)
    return [dx, dgamma, dbeta] if y is None else [dx, dgamma, dbeta, gated]
