"""Trains the GN model to compute what the BN model does, on augmented copies of the samples.

Small groups take a mean and a scale from every few channels, which no fit of a single layer can put
back. Trained end to end, the layers learn to carry that information in other ways.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from ...ops.muon import Muon, hidden_weights
from .outputs import run_parts
from .samples import Chunk, map_tensors, tensors_in
from .structure import Sites, get_conv, get_norm

_EPOCHS = 50
# Of the teacher's forward passes. Two cores then take under a quarter of an hour.
_MOST_FLOPS_ON_A_CPU = 3.1e13
# As a share of the root mean square of a layer's weights.
_LEARNING_RATE = 0.001
_WARMUP_STEPS = 20
# Muon's updates are a fifth of its rate.
_MUON_FACTOR = 5
# Of the model's output in the loss. The blocks' outputs together have a weight of 1.
_OUTPUT_WEIGHT = 0.05


def count_steps(teacher: nn.Module, chunks: list[Chunk]) -> int:
    """Returns how long to train. That depends on the kind of device, but not on its speed."""
    steps = _EPOCHS * len(chunks)
    if chunks[0].device.type != "cpu":
        return steps
    with FlopCounterMode(display=False) as counter:
        chunks[0].run(teacher)
    return min(steps, math.ceil(_MOST_FLOPS_ON_A_CPU / (counter.get_total_flops() + 1)))


def distill(
    student: nn.Module,
    teacher: nn.Module,
    chunks: list[Chunk],
    parts: list[str],
    sites: Sites,
    steps: int,
    after_step: Callable,
) -> None:
    """Trains the student's norms and the convs before them. It draws from torch's generator."""
    optimizer = _build_optimizer(student, sites)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / _WARMUP_STEPS, 1) * (1 - step / steps)
    )
    # An error in a late block counts more, since few layers are left to make up for it.
    compared = list(dict.fromkeys(_block_of(name, sites) for name in sites))
    shares = torch.linspace(0, 2, len(compared)).softmax(0).tolist()
    weights = dict(zip(compared, shares, strict=True)) | dict.fromkeys(parts, _OUTPUT_WEIGHT)
    for step in range(steps):
        chunk = chunks[step % len(chunks)]
        augmented = replace(chunk, batch=map_tensors(_augment, chunk.batch))
        _backpropagate(student, teacher, augmented, weights)
        optimizer.step()
        schedule.step()
        student.zero_grad()
        after_step()


def _block_of(norm: str, sites: Sites) -> str:
    """Returns the smallest part around a norm that holds another, such as a residual block.

    The norm stands for itself if that part is the whole model.
    """
    block = norm
    while block and sum(name.startswith(f"{block}.") for name in sites) < 2:
        block = block.rpartition(".")[0]
    return block or norm


def _build_optimizer(student: nn.Module, sites: Sites) -> Muon:
    hidden = hidden_weights(student)
    layers: list[nn.Module] = [get_norm(student, name) for name in sites]
    layers += [get_conv(student, site.conv) for site in sites.values() if site.conv]
    groups = []
    for layer in layers:
        weight = layer.get_parameter("weight")
        rate = _LEARNING_RATE * float(weight.square().mean().sqrt())
        if weight in hidden:
            groups.append({"params": [weight], "lr": _MUON_FACTOR * rate, "muon": True})
        else:
            groups.append({"params": list(layer.parameters(recurse=False)), "lr": rate})
    return Muon(groups, betas=(0.9, 0.99), eps=1e-12, weight_decay=0, fused=True)


def _backpropagate(
    student: nn.Module, teacher: nn.Module, chunk: Chunk, weights: dict[str, float]
) -> None:
    """The loss is the share of each named part's output variance that the student misses."""
    wanted: dict[str, list[Tensor]] = defaultdict(list)
    losses = []

    def keep(name: str, _: tuple, output: object) -> None:
        wanted[name] += [x.clone() for x in tensors_in(output)]  # A ReLU may overwrite them.

    def compare(name: str, _: tuple, output: object) -> None:
        for found in tensors_in(output):
            expected = wanted[name].pop(0)
            error = (found - expected).square().mean()
            losses.append(weights[name] * error / (expected.var(correction=0) + 1e-12))

    run_parts(teacher, chunk, list(weights), keep)
    with torch.enable_grad():
        run_parts(student, chunk, list(weights), compare)
        torch.stack(losses).sum().backward()


def _augment(x: Tensor) -> Tensor:
    """Warps, blends and tints images or clips (N, C, ..., H, W), and leaves other tensors alone."""
    if x.ndim < 4 or not x.is_floating_point():
        return x
    planes = x.cpu().flatten(1, -3)
    count = len(planes)
    warps = torch.eye(2, 3) + torch.randn(count, 2, 3) * torch.tensor([0.15, 0.15, 0.45])
    warps[:, 0] *= torch.randn(count, 1).sign()  # A mirror.
    grid = F.affine_grid(warps, list(planes.shape), align_corners=False)
    # One smooths fine texture away and the other adds some, so the real samples lie between them.
    mode = "bicubic" if torch.rand(1) < 0.6 else "nearest"
    planes = F.grid_sample(planes, grid, mode, "reflection", align_corners=False)

    regions = F.interpolate(torch.rand(count, 1, 2, 2), planes.shape[2:], mode="bilinear")
    planes = planes.lerp(planes[torch.randperm(count)], (8 * regions - 4.3).clamp(0, 1))

    values = planes.view(*x.shape[:2], -1)
    mean = values.mean(2, keepdim=True)
    contrast = 1.1 + 0.2 * torch.randn(count, 1, 1)
    tint = 0.2 * values.std(correction=0) * torch.randn_like(mean)
    return (mean + tint + contrast * (values - mean)).view(x.shape)
