#!/usr/bin/env python
"""Converts six BN networks to GN, and prints what each keeps beside a plain swap of layers."""

import argparse
import io
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from common.conversion_networks import Network, net_3d, timm_network, unet
from tabulate import tabulate
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gn_plugins import convert_to_group_norm
from gn_plugins.ops.backends import cpu_has_bf16
from gn_plugins.weights.convert.norms import copy_with_norms, fitting_groups, make_group_norm
from gn_plugins.weights.convert.outputs import watch_inputs
from gn_plugins.weights.convert.teacher import Moments

_TIMM = (
    "resnet50.tv_in1k",
    "resnet18.tv_in1k",
    "efficientnet_b0.ra_in1k",
    "mobilenetv3_small_100.lamb_in1k",
)
NETWORKS: dict[str, Callable[[Path], Network]] = {
    **{name: partial(timm_network, name) for name in _TIMM},
    "resnet50_at_224": partial(timm_network, _TIMM[0], size=224),
    "unet": unet,
    "3d": net_3d,
}
HEADERS = [
    "Network",
    "BN",
    "Plain swap",
    "Converted",
    "Ratio",
    "In bf16",
    "At 3x the size",
    "Agreement",
    "Follows the input",
    "Seconds",
]


class Rounding(TorchFunctionMode):
    """Rounds the inputs and the result of each conv and linear layer to bf16, as autocast does."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ not in ("conv2d", "conv3d", "linear"):
            return func(*args, **kwargs or {})
        rounded = (x.bfloat16().float() if isinstance(x, torch.Tensor) else x for x in args)
        return func(*rounded, **kwargs or {}).bfloat16().float()


def mixed_precision(device: str) -> AbstractContextManager[Any]:
    """A CPU without bf16 instructions would take many times as long under autocast."""
    if device == "cpu" and not cpu_has_bf16():
        return Rounding()
    return torch.autocast(torch.device(device).type, torch.bfloat16)


@torch.no_grad()
def input_share(model: nn.Module, batches: Iterable[Tensor]) -> float:
    """Returns the share of a group's variance that follows the input, in the median GN layer.

    That is what is left of it once each channel's mean over all samples is taken out.
    """
    norms = {name: part for name, part in model.named_modules() if isinstance(part, nn.GroupNorm)}
    moments = defaultdict(list)

    def record(name: str, norm: nn.GroupNorm, args: tuple, _: dict) -> None:
        x = getattr(norm, "before", nn.Identity())(args[0])
        moments[name].append(Moments.of(x))

    with watch_inputs(norms, record):
        for batch in batches:
            model(batch)
    shares = []
    for name, parts in moments.items():
        mean, std = (x.unflatten(1, (norms[name].num_groups, -1)) for x in Moments.cat(parts))
        within = std.square().mean((0, 2))
        whole = within + mean.var(2, correction=0).mean(0)
        left = within + (mean - mean.mean(0)).var(2, correction=0).mean(0)
        shares.append(float((left / whole).mean()))
    return median(shares)


def measure(network: Network, device: str, groups: int | None) -> list[str]:
    teacher, began = network.model.to(device), time.perf_counter()
    batches = network.calibration.split(8)
    student = convert_to_group_norm(teacher, batches, num_groups=groups, min_agreement=0)
    seconds = time.perf_counter() - began
    swapped = copy_with_norms(
        teacher,
        lambda _, bn: make_group_norm(bn, fitting_groups(len(bn.get_buffer("running_mean")), 32)),
    )

    @torch.no_grad()
    def score(model: nn.Module, times: int = 1, bf16: bool = False) -> float:
        with mixed_precision(device) if bf16 else nullcontext():
            return network.score(
                torch.cat(
                    [model(x.to(device)).cpu() for x in network.inputs(times).split(8 // times)]
                )
            )

    bn, gn = score(teacher), score(student)
    ratios = (
        gn / bn,
        score(student, bf16=True) / score(teacher, bf16=True),
        math.nan if groups else score(student, 3) / score(teacher, 3),
    )
    share = input_share(student, network.inputs(1).to(device).split(8))
    scores = (f"{value:.1f}" for value in (bn, score(swapped), gn))
    return [
        *scores,
        *(f"{value:.3f}" for value in (*ratios, student.gn_agreement, share)),
        f"{seconds:.0f}",
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, required=True, help="the folder that docs/results/setup.md describes"
    )
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=[*_TIMM, "unet", "3d"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--groups", type=int, help="default: the conversion chooses them")
    arguments = parser.parse_args()
    rows = []
    for name in arguments.networks:
        with redirect_stdout(io.StringIO()):  # pycocotools prints as it loads.
            built = NETWORKS[name](arguments.data)
        rows.append([name, *measure(built, arguments.device, arguments.groups)])
        print(*rows[-1], flush=True)
    print(tabulate(rows, HEADERS, "github", disable_numparse=True))
