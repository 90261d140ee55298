"""Checks the Triton kernels on a GPU, then times them beside eager torch, torch.compile and Liger.

Needs torch and Triton alone: PYTHONPATH=. python benchmarks/benchmark_kernels.py
"""

import argparse
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from itertools import product
from statistics import median
from typing import Any

import torch
from common.kernel_workloads import GROUPS, LARGE_MAPS, LAYERS, Layer, Norm, resnet50, unfused
from torch import Tensor
from torch.nn import functional as F

from gn_plugins.ops import group_norm
from gn_plugins.ops.backends import BACKENDS, has_kernels

Work = Callable[[], Any]
COMPILED = "torch.compile"


def ours(x: Tensor, gamma: Tensor, beta: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
    return group_norm(x, GROUPS, gamma, beta, 1e-5, residual, relu)


def contenders(skip: list[str]) -> dict[str, Norm]:
    norms = {"ours": ours, "eager": unfused(F.group_norm), COMPILED: unfused(F.group_norm)}
    if find_spec("liger_kernel") and "Liger" not in skip:
        from liger_kernel.ops.group_norm import LigerGroupNormFunction as Liger

        norms["Liger"] = unfused(
            lambda x, groups, gamma, beta: Liger.apply(x, gamma, beta, len(gamma), groups, 1e-5)
        )
    return {name: norm for name, norm in norms.items() if name not in skip}


def values(shape: tuple[int, ...], dtype: torch.dtype, last: bool) -> Tensor:
    x = torch.randn(shape, device="cuda", dtype=dtype)
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x


def in_turn(works: dict[str, Work], rounds: int = 15) -> dict[str, float]:
    """Median milliseconds of each, Python's share included."""
    times: dict[str, list[float]] = {name: [] for name in works}
    for _, (name, work) in product(range(rounds), works.items()):
        torch.cuda.synchronize()
        began = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times[name].append(1000 * (time.perf_counter() - began))
    return {name: median(own) for name, own in times.items()}


def replayed(work: Work) -> Work:
    """``work`` as a CUDA graph, which leaves the GPU's time alone."""
    graph = torch.cuda.CUDAGraph()
    work()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        work()
    return graph.replay


def print_times(title: str, works: dict[str, Work]) -> None:
    eager = in_turn(works)
    for kind, times in (
        ("with Python", eager),
        ("GPU alone", in_turn({n: replayed(w) for n, w in works.items()})),
    ):
        cells = [f"{name} {ms:.2f} ms ({ms / times['ours']:.2f}x)" for name, ms in times.items()]
        print(f"  {title}, {kind}: {', '.join(cells)}", flush=True)


def layers_work(name: str, norm: Norm, layers: list[Layer], tensors: list[list[Tensor]]) -> Work:
    """Every layer's forward pass and then one backward pass, as in a model."""

    def forward(tensors: list[list[Tensor]]) -> list[Tensor]:
        return [
            norm(own[0], own[1], own[2], own[3] if add else None, relu)
            for own, (_, add, relu) in zip(tensors, layers, strict=True)
        ]

    run = torch.compile(forward, dynamic=False) if name == COMPILED else forward
    upstream, leaves = (
        [torch.randn_like(y) for y in run(tensors)],
        [t for own in tensors for t in own],
    )
    return lambda: torch.autograd.grad(run(tensors), leaves, upstream)


def time_layers(norms: dict[str, Norm], half: torch.dtype) -> None:
    print("A model's GN layers, forward and backward; in brackets, the time as a multiple of ours")
    # torch's default, and the usual choice for speed.
    settings = {"fp32, contiguous": (torch.float32, False), f"{half}, channels_last": (half, True)}
    for (model, layers), (setting, (dtype, last)) in product(LAYERS.items(), settings.items()):
        tensors = []
        for shape, add, _ in layers:
            shapes = [shape, shape[1:2], shape[1:2]] + [shape] * add
            tensors.append(
                [values(own, dtype, last and len(own) > 1).requires_grad_() for own in shapes]
            )
        print_times(
            f"{model}, {setting}", {n: layers_work(n, f, layers, tensors) for n, f in norms.items()}
        )
        torch.compiler.reset()


def time_resnet(norms: dict[str, Norm], half: torch.dtype) -> None:
    print(f"A whole ResNet-50, forward and backward, on 2 images of 800x1344, autocast to {half}")

    def step(model: Any, images: Tensor) -> None:
        with torch.autocast("cuda", half, cache_enabled=False):
            loss = model(images).float().square().mean()
        torch.autograd.grad(loss, list(model.parameters()))

    works: dict[str, Work] = {}
    for name, norm in norms.items():
        # Eager torch and Liger undo channels_last in every norm, so they get their own layout.
        last = name in ("ours", COMPILED)
        model = resnet50(norm).cuda()
        images = values((2, 3, 800, 1344), torch.float32, last)
        works[name] = partial(step, torch.compile(model) if name == COMPILED else model, images)
    print_times("ResNet-50", works)


def time_bandwidth(half: torch.dtype) -> None:
    print(
        "Large maps, as a share of a device copy's rate: "
        "each tensor counted once (and each pass counted)"
    )
    for shape, dtype, last in product(LARGE_MAPS, (torch.float32, half), (False, True)):
        print(
            f"  {shape}, {dtype}, {'channels_last' if last else 'contiguous'}: "
            f"{_shares(shape, dtype, last)}"
        )


def _shares(shape: tuple[int, ...], dtype: torch.dtype, last: bool) -> str:
    # Several tensors in rotation, so that none is still in the cache when its turn comes.
    ring = [values(shape, dtype, last) for _ in range(12)]
    triples = [ring[start : start + 3] for start in range(0, len(ring), 3)] * 5
    gamma, kernels = torch.randn(shape[1], device="cuda"), BACKENDS["kernels"]
    stats = kernels.forward(ring[0], gamma, gamma, None, GROUPS, 1e-5, True)[1]
    # The tensors that must be read or written, the passes that are made over them, and the work.
    kinds: dict[str, tuple[int, int, Callable[..., Any]]] = {
        "copy": (2, 2, lambda x, other, _: other.copy_(x)),
        "forward": (2, 3, lambda x, *_: kernels.forward(x, gamma, gamma, None, GROUPS, 1e-5, True)),
        "with residual": (
            3,
            4,
            lambda x, added, _: kernels.forward(x, gamma, gamma, added, GROUPS, 1e-5, True),
        ),
        "backward": (
            3,
            5,
            lambda x, dy, _: kernels.backward(dy, x, None, gamma, gamma, stats, True),
        ),
        "backward with residual": (
            5,
            7,
            lambda x, dy, y: kernels.backward(dy, x, y, gamma, gamma, stats, True),
        ),
    }

    def each(work: Callable[..., Any]) -> None:
        for triple in triples:
            work(*triple)

    times = in_turn({name: replayed(partial(each, work)) for name, (_, _, work) in kinds.items()})
    one_pass = times.pop("copy") / 2
    cells = [
        f"{n} {kinds[n][0] * one_pass / ms:.0%} ({kinds[n][1] * one_pass / ms:.0%})"
        for n, ms in times.items()
    ]
    return f"copy {ring[0].nbytes * len(triples) / one_pass / 1e9:.2f} TB/s, {', '.join(cells)}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parts = ["checks", "bandwidth", "layers", "resnet", COMPILED, "Liger"]
    parser.add_argument("--skip", nargs="+", choices=parts, default=[])
    skip, began = parser.parse_args().skip, time.perf_counter()
    if not (torch.cuda.is_available() and has_kernels(torch.cuda.current_device())):
        sys.exit(
            "This needs an NVIDIA GPU of compute capability 7.5 or later, and Triton 3.6 or later."
        )
    import triton
    from common.kernel_checks import gpu_checks

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    half = torch.bfloat16 if has_bf16 else torch.float16
    with torch.cuda.stream(torch.cuda.Stream()):  # Graphs cannot be captured on the default stream.
        if "checks" not in skip:
            checks = list(gpu_checks())
            for check in checks:
                check()
            print(
                f"All {len(checks)} checks passed in {time.perf_counter() - began:.0f} s.",
                flush=True,
            )
        if "bandwidth" not in skip:
            time_bandwidth(half)
        if "layers" not in skip:
            time_layers(contenders(skip), half)
        if "resnet" not in skip:
            time_resnet(contenders(skip), half)
    print(f"Done in {time.perf_counter() - began:.0f} s.")


if __name__ == "__main__":
    main()
