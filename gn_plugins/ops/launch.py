"""Chooses tiles for the Triton kernels and starts them.

``forward``, ``normalize`` and ``backward`` take and return what those of masked.py do. A kernel
needs a pointer even for a tensor that it does not read, so another stands in for one that is None.
"""

import math
from collections.abc import Callable, Hashable
from functools import cache, lru_cache

import torch
from torch import Tensor
from triton import JITFunction, cdiv, next_power_of_2

from . import kernels

# (channels, positions, warps) of a tile, by whether channels come last.
_TILES = {False: (8, 256, 4), True: (64, 32, 4)}
_PROGRAMS_PER_PROCESSOR = 8
# One pass holds a whole group in registers, up to this many positions and values.
_WHOLE_POSITIONS = 256
_WHOLE_TILE = 8192
_MERGE_BLOCK = 1024
_MERGE_CHANNELS = 8
_VECTOR = 8


class _Launch:
    """A kernel with its grid, sizes and constants. Called with its tensors."""

    def __init__(
        self, kernel: JITFunction, programs: int, settings: dict[str, float], warps: int = 4
    ) -> None:
        self.kernel = kernel
        self.grid = (programs, 1, 1)
        self.warps = warps
        self.settings = [settings[name] for name in kernel.arg_names if name in settings]
        self.compiled: Callable[..., None] | None = None

    def __call__(self, *tensors: Tensor) -> None:
        if self.compiled is not None:
            self.compiled(*tensors, *self.settings)
            return
        compiled = self.kernel[self.grid](*tensors, *self.settings, num_warps=self.warps)
        if compiled:
            # Kept because Triton's look-up takes longer than many of the kernels.
            self.compiled = compiled[self.grid]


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
        dtypes: tuple[torch.dtype, ...] = (),
    ) -> None:
        samples = shape[0]
        channels = shape[1]
        positions = math.prod(shape[2:])
        group = channels // groups
        whole_tile = _whole_tile(group, positions, last)
        self.whole = whole_tile is not None
        block, length, warps = whole_tile or _TILES[last]
        blocks = samples * cdiv(channels, block)
        tiles = cdiv(positions, length)
        span = cdiv(tiles, max(_processors(device) * _PROGRAMS_PER_PROCESSOR // blocks, 1))
        splits = cdiv(tiles, span)
        self.partials = samples * (2 * splits * channels + max(2 * groups, splits))

        rank = 0
        height = 1
        width = positions
        if padded:
            rank = len(shape) - 2
            width = shape[-1]
        if rank > 1:
            height = shape[-2]
        innermost = channels if last else positions
        align = 1 if innermost % _VECTOR else _VECTOR
        settings = {
            "N": samples,
            "C": channels,
            "S": positions,
            "H": height,
            "W": width,
            "D": group,
            "splits": splits,
            "span": span,
            "eps": eps,
            "LAST": last,
            "ALIGN": align,
            "BC": block,
            "BS": length,
            "BLOCK": _MERGE_BLOCK,
            "ADD": add,
            "RELU": relu,
            "GROUP": group,
            "RANK": rank,
        }
        # What tells one set of compiled kernels from another.
        self.variant = (
            device,
            dtypes,
            last,
            whole_tile,
            self.whole and group,
            align,
            add,
            relu,
            rank,
        )

        def tiled(kernel: JITFunction, **changes: bool) -> _Launch:
            return _Launch(kernel, blocks * splits, settings | changes, warps)

        # The residual's gradient is the output's, unless the first pass gates it for a ReLU.
        gated = add and relu
        self.normalize = tiled(kernels.normalize)
        if self.whole:
            self.forward_whole = tiled(kernels.forward_whole)
            self.backward_whole = tiled(kernels.backward_whole, ADD=gated)
            group_programs = 0
        else:
            group_programs = samples * groups
            self.partial_moments = tiled(kernels.partial_moments)
            self.merge_moments = _Launch(kernels.merge_moments, group_programs, settings)
            self.partial_gradients = tiled(kernels.partial_gradients, ADD=gated)
            self.input_gradient = tiled(kernels.input_gradient, RELU=relu and not add)
        self.merge_gradients = _Launch(
            kernels.merge_gradients,
            group_programs + cdiv(channels, _MERGE_CHANNELS),
            settings | {"group_programs": group_programs, "BC": _MERGE_CHANNELS},
        )


def _whole_tile(group: int, positions: int, last: bool) -> tuple[int, int, int] | None:
    """The (channels, positions, warps) of a tile that holds whole groups, if there is one."""
    length = 64 if positions <= 64 else _WHOLE_POSITIONS
    if positions > length or group * length > _WHOLE_TILE or group != next_power_of_2(group):
        return None
    block = max(group, 32 if last else 2048 // length)
    if block * length > 4096:
        return block, length, 8
    return block, length, 4


@cache
def _processors(device: int) -> int:
    if device < 0:  # The interpreter, which runs on the CPU.
        return 2
    return torch.cuda.get_device_properties(device).multi_processor_count


_cached_plan = lru_cache(maxsize=8192)(_Plan)


def _plan(
    x: Tensor, gamma: Tensor, groups: int, eps: float, add: bool, relu: bool, extents: Tensor | None
) -> _Plan:
    last = not x.is_contiguous()
    dtypes = (x.dtype, gamma.dtype)
    return _cached_plan(
        x.shape, last, groups, eps, add, relu, x.get_device(), extents is not None, dtypes
    )


def variant(
    x: Tensor, gamma: Tensor, groups: int, eps: float, add: bool, relu: bool, extents: Tensor | None
) -> Hashable:
    """Returns a key that is equal for calls that run the same compiled kernels on one device."""
    return _plan(x, gamma, groups, eps, add, relu, extents).variant


def _aligned(values: Tensor) -> Tensor:
    """A compiled launch assumes 16-byte alignment, which a slice may lack."""
    if values.data_ptr() % 16:
        return values.clone()
    return values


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
    plan = _plan(x, gamma, groups, eps, residual is not None, relu, extents)
    limits = gamma if extents is None else extents
    y = torch.empty_like(x)
    x = _aligned(x)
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
    plan = _plan(x, gamma, stats.shape[1], 0.0, residual is not None, relu, extents)
    limits = gamma if extents is None else extents
    y = torch.empty_like(x)
    x = _aligned(x)
    added = x if residual is None else _aligned(residual)
    with torch.cuda.device(x.get_device()):
        plan.normalize(x, added, gamma, beta, stats, y, limits)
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
    plan = _plan(x, gamma, stats.shape[1], 0.0, y is not None, relu, extents)
    limits = gamma if extents is None else extents
    x = _aligned(x)
    dy = _aligned(dy)
    dx, dgamma, dbeta = map(torch.empty_like, (x, gamma, beta))
    gradients = [dx, dgamma, dbeta]
    gate = x
    gated = dy
    if y is not None:
        gate = y
        gated = torch.empty_like(x)
        gradients.append(gated)
    partials = stats.new_empty(plan.partials)
    with torch.cuda.device(x.get_device()):
        if plan.whole:
            plan.backward_whole(dy, x, gate, gamma, beta, stats, partials, gated, dx, limits)
            plan.merge_gradients(partials, gamma, dgamma, dbeta, limits)
        else:
            plan.partial_gradients(dy, x, gate, gamma, beta, stats, partials, gated, limits)
            plan.merge_gradients(partials, gamma, dgamma, dbeta, limits)
            plan.input_gradient(gated, x, gamma, beta, stats, partials, dx, limits)
    return gradients
