"""Checks of the Triton kernels against float64. Needs torch and Triton alone.

python benchmarks/common/kernel_checks.py DEVICE SHARE SHARES

This runs one share of them, and prints how many passed. On the CPU, set TRITON_INTERPRET=1.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import cycle, product
from types import ModuleType

import torch
from torch import Tensor
from torch.testing import assert_close

from gn_plugins.layers import GroupNorm
from gn_plugins.ops import guard, kernels, recomputing

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# Error as a share of the largest value. Half precision gets one rounding of the result.
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 2**-7, torch.float16: 2**-10}
FUSIONS = tuple(product((False, True), repeat=2))


@dataclass(frozen=True)
class Case:
    shape: tuple[int, ...]
    groups: int
    last: bool
    dtype: torch.dtype = torch.float32
    add: bool = True
    relu: bool = True
    mean: float = 0.5
    extents: tuple[tuple[int, ...], ...] | None = None

    def values(self, device: str, mean: float = 0.0) -> Tensor:
        x = (torch.randn(self.shape, device=device) + mean).to(self.dtype)
        return x.movedim(1, -1).contiguous().movedim(-1, 1) if self.last else x


def cases() -> Iterator[Case]:
    """Every dtype and fusion on a split map and on RoIs, and then the awkward shapes."""
    shape: tuple[int, ...]
    for shape, last, dtype, fusion in product(
        ((1, 8, 16, 17), (2, 16, 7, 7)), (False, True), DTYPES, FUSIONS
    ):
        yield Case(shape, 2, last, dtype, fusion[0], fusion[1])
    awkward: tuple[tuple[tuple[int, ...], int], ...] = (
        ((2, 16, 25, 42), 8),  # rows that are not aligned
        ((1, 24, 3, 17, 9), 2),  # clips, and a group that is no power of two
        ((2, 6, 33, 9), 6),  # Instance Norm, and channels that are not aligned
        ((1, 136, 17, 17), 1),  # Layer Norm
        ((2, 48, 14, 14), 6),  # a mask head
        ((1, 128, 2, 4, 8), 2),  # a wide group in one pass
    )
    for ((shape, groups), last), dtype in zip(product(awkward, (False, True)), cycle(DTYPES)):
        yield Case(shape, groups, last, dtype)
    # More partial sums than are merged at once: over the samples, and within a group.
    yield Case((130, 8, 1, 2), 2, last=True)
    yield Case((1, 1032, 3, 3), 1, last=True)
    for shape, last in product(((1, 8, 60, 70), (2, 32, 14, 14)), (False, True)):
        yield Case(shape, 4, last, mean=100.0)
    yield from _padded_cases()


def _padded_cases() -> Iterator[Case]:
    sizes: tuple[tuple[tuple[int, ...], tuple[tuple[int, ...], ...]], ...] = (
        ((2, 8, 24, 25), ((24, 9), (3, 25))),  # split, with splits that hold only padding
        ((2, 16, 7, 8), ((7, 3), (2, 8))),  # in one pass
    )
    for ((shape, extents), last, fusion), dtype in zip(
        product(sizes, (False, True), FUSIONS), cycle(DTYPES)
    ):
        yield Case(shape, 2, last, dtype, fusion[0], fusion[1], extents=extents)
    for last in (False, True):
        yield Case((2, 8, 4, 9, 10), 2, last, extents=((2, 9, 4), (4, 5, 10)))
        yield Case((2, 8, 300), 2, last, mean=100.0, extents=((300,), (41,)))
        yield Case(
            (3, 8, 17, 17), 2, last, extents=((0, 5), (99, 99), (1, 2))
        )  # empty, too large, tiny


def formula(x: Tensor, gamma: Tensor, beta: Tensor, groups: int) -> Tensor:
    grouped = x.reshape(len(x), groups, -1)
    centred = grouped - grouped.mean(2, keepdim=True)
    normalized = (centred / (centred.square().mean(2, keepdim=True) + 1e-5).sqrt()).reshape(x.shape)
    per_channel = (-1,) + (1,) * (x.dim() - 2)
    return normalized * gamma.view(per_channel) + beta.view(per_channel)


def each_alone(case: Case, x: Tensor, gamma: Tensor, beta: Tensor, residual: Tensor) -> Tensor:
    """The formula on each sample's own corner, before the ReLU, with zeros around it."""
    if case.extents is None:
        return formula(x, gamma, beta, case.groups) + residual * case.add
    y = torch.zeros_like(x)
    for index, extent in enumerate(case.extents):
        own = (slice(index, index + 1), slice(None), *map(slice, extent))
        if min(extent):
            y[own] = formula(x[own], gamma, beta, case.groups) + residual[own] * case.add
    return y


def check_against_float64(case: Case, device: str, backend: ModuleType = guard) -> None:
    torch.manual_seed(0)
    x, residual, dy = case.values(device, case.mean), case.values(device), case.values(device)
    gamma, beta = torch.randn(2, case.shape[1], device=device)
    inputs = [tensor.double().requires_grad_() for tensor in (x, gamma, beta, residual)]
    expected = each_alone(case, *inputs)
    dy[(expected.abs() < 1e-3) & (expected != 0)] = (
        0  # At the ReLU's kink either gradient is right.
    )
    extents = None if case.extents is None else torch.tensor(case.extents, device=device)
    x.masked_fill_(expected == 0, torch.nan)  # Whatever the padding holds must not matter.
    expected = expected.relu() if case.relu else expected
    wanted = [expected, *torch.autograd.grad(expected, inputs, dy.double())]

    added = residual if case.add else None
    y, stats = backend.forward(x, gamma, beta, added, case.groups, 1e-5, case.relu, extents)
    gate = y if case.add and case.relu else None
    gradients = backend.backward(dy, x, gate, gamma, beta, stats, case.relu, extents)
    assert (
        y.dtype == x.dtype == gradients[0].dtype
        and y.stride() == x.stride() == gradients[0].stride()
    )
    again = backend.normalize(x, gamma, beta, added, stats, case.relu, extents)
    assert torch.equal(again, y), f"{case}: recomputed"
    assert not guard.given_up, f"{case}: fell back to torch"
    for name, ours, exact in zip(
        ("y", "dx", "dgamma", "dbeta", "dresidual"), [y, *gradients], wanted, strict=False
    ):
        error = ((ours - exact).abs().max() / exact.abs().max()).item()
        assert error < TOLERANCES[ours.dtype], f"{case}: {name} is off by {error:.1e}"


def gpu_checks() -> Iterator[Callable[[], None]]:
    real = [
        ((2, 64, 400, 672), 32),
        ((2, 2048, 25, 42), 1),
        ((2, 256, 8, 55, 55), 32),
        ((512, 2048, 7, 7), 32),
    ]
    large = [Case(*sizes, last, mean=100.0) for sizes, last in product(real, (False, True))]
    large += [
        Case((2, 256, 200, 336), 32, last, extents=((200, 272), (168, 336)))
        for last in (False, True)
    ]
    for case in (*cases(), *large):
        yield partial(check_against_float64, case, "cuda")
    for last in (False, True):
        for check in (_repeatable, _compiles_once, _under_compile, _beyond_32_bits, _odd_inputs):
            yield partial(check, last)


def _step(
    layer: Callable[..., Tensor], norm: GroupNorm, x: Tensor, residual: Tensor
) -> list[Tensor]:
    inputs = [x.detach().requires_grad_(), residual.detach().requires_grad_()]
    y = layer(*inputs, True)
    return [y, *torch.autograd.grad(y.square().sum(), [*inputs, *norm.parameters()])]


def _repeatable(last: bool) -> None:
    """The same bits every time, recomputed or not."""
    case, norm = Case((2, 256, 100, 168), 32, last), GroupNorm(32, 256).cuda()
    x, residual = case.values("cuda"), case.values("cuda")
    first = _step(norm, norm, x, residual)
    assert first[0].grad_fn is not None and "FusedGroupNorm" in first[0].grad_fn.name()
    for repeat in range(20):
        with recomputing() if repeat % 2 else nullcontext():
            assert_close(_step(norm, norm, x, residual), first, rtol=0, atol=0)


def _compiles_once(last: bool) -> None:
    def compiled() -> int:
        jitted = [kernel for kernel in vars(kernels).values() if hasattr(kernel, "device_caches")]
        return sum(len(cache[0]) for kernel in jitted for cache in kernel.device_caches.values())

    norm, counts = GroupNorm(32, 64).cuda(), []
    for samples, height, width in [
        (2, 40, 40),
        (2, 41, 41),
        *((1 + i % 3, 30 + 7 * i, 50 + i) for i in range(30)),
    ]:
        x = Case((samples, 64, height, width), 32, last).values("cuda")
        _step(norm, norm, x, x)
        counts.append(compiled())
    assert 0 < counts[1] == counts[-1], f"new image sizes compiled new kernels: {counts}"


def _under_compile(last: bool) -> None:
    norm = GroupNorm(8, 64).cuda()
    compiled = torch.compile(norm, fullgraph=True, dynamic=True)
    for shape in ((2, 64, 30, 40), (3, 64, 7, 7)):
        case = Case(shape, 8, last, torch.float16)  # torch does not compile bf16 for a T4.
        x, residual = case.values("cuda"), case.values("cuda")
        assert_close(
            _step(compiled, norm, x, residual), _step(norm, norm, x, residual), rtol=0, atol=0
        )


def _beyond_32_bits(last: bool) -> None:
    """A sample of over 2**31 values, tiled from a small one, must give tiles of its result."""
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        print("Skipped 64-bit offsets, which need 24 GB.", file=sys.stderr)
        return
    norm, small = (
        GroupNorm(32, 256).cuda(),
        Case((1, 256, 8, 1024), 32, last, torch.float16).values("cuda"),
    )
    layout = torch.channels_last if last else torch.contiguous_format
    results = []
    for copies in (1, 1040):
        x = small.repeat(1, 1, copies, 1).contiguous(memory_format=layout).requires_grad_()
        y = norm(x, relu=True)
        (dx,) = torch.autograd.grad(y, x, y)
        results.append(
            [
                tensor[:, :, rows].clone()
                for tensor in (y, dx)
                for rows in (slice(8), slice(-8, None))
            ]
        )
        del x, y, dx
    assert_close(results[1], results[0], rtol=2e-3, atol=2e-3)


def _odd_inputs(last: bool) -> None:
    """Slices, mixed layouts, autocast, NaN, an empty batch and a second derivative."""
    norm, stock = GroupNorm(2, 6).cuda(), torch.nn.GroupNorm(2, 6).cuda()

    def unfused(x: Tensor, residual: Tensor, _: bool) -> Tensor:
        return (torch.group_norm(x, 2, norm.weight, norm.bias) + residual).relu()

    x, other = (Case((3, 6, 19, 21), 2, layout).values("cuda") for layout in (last, not last))
    for pair in (
        (x[:2], x[1:]),
        (x[1:], other[1:]),
        (x[..., ::2], other[..., ::2]),
        (x, other[:1, :, :1]),
    ):
        assert_close(_step(norm, norm, *pair), _step(unfused, norm, *pair), rtol=1e-4, atol=1e-4)
    with torch.autocast("cuda", torch.bfloat16):
        assert norm(x.bfloat16()).dtype == torch.bfloat16
    assert norm(x * torch.nan, relu=True).isnan().all()
    assert norm(x[:0]).shape == (0, 6, 19, 21)
    seconds = []
    for layer in (norm, stock):
        leaf = x.clone().requires_grad_()
        (first,) = torch.autograd.grad(layer(leaf).sin().sum(), leaf, create_graph=True)
        seconds.append(torch.autograd.grad(first.square().sum(), leaf))
    assert_close(seconds[0], seconds[1], rtol=1e-3, atol=1e-4)


if __name__ == "__main__":
    device, share, shares = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    on_a_cpu = (partial(check_against_float64, case, "cpu") for case in cases())
    checks = list(gpu_checks() if device == "cuda" else on_a_cpu)[share::shares]
    for check in checks:
        check()
    assert not guard.given_up
    print(len(checks))
