"""One forward and backward pass of a fixed batch through a copy of a model, summarised layer by layer."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from detectron2.layers import NaiveSyncBatchNorm
from detectron2.utils.events import EventStorage
from torch import Tensor, nn

from ..seeding import seeded
from .diagnosis import diagnose, exemptions
from .distribution import Distribution, rounded
from .layer_watch import Layer, LayerWatch

QUANTITIES = ("activation", "pre_activation", "gradient", "weight_gradient")


def probe(model: nn.Module, micro_batches: Sequence[Sequence[Any]]) -> dict[str, Any]:
    """A line of monitor.json, without its "iteration". ``model`` and torch's generators stay as they were."""
    twin = _copy_for_one_process(model).train()
    watch = LayerWatch(twin)
    examples, total = sum(map(len, micro_batches)), 0.0
    device = next(twin.parameters()).device
    with torch.compiler.set_stance("force_eager"), torch.enable_grad(), EventStorage():
        for samples in micro_batches:
            with seeded(samples[0].get("seed", 0), device):
                total += _forward_and_backward(twin, watch, samples)
    exempt = exemptions(twin)
    layers = {
        name: _summary(layer, examples)
        | ({"exempt": exempt[layer.module]} if layer.module in exempt else {})
        for name, layer in watch.layers.items()
    }
    loss = rounded(total / examples) if math.isfinite(total) else None
    return {
        "examples": examples,
        "loss": loss,
        "findings": diagnose(layers, examples),
        "layers": layers,
    }


def _forward_and_backward(model: nn.Module, watch: LayerWatch, samples: Sequence[Any]) -> float:
    try:
        with watch:
            losses = model(samples)
    except FloatingPointError:  # detectron2's RPN raises this before any loss is computed.
        return math.nan
    # Summed over the examples, so that a gradient's size does not depend on how many there are.
    loss = torch.stack([*losses.values()]).sum() * len(samples)
    loss.backward()
    return loss.item()


def _summary(layer: Layer, examples: int) -> dict[str, Any]:
    weight, weight_gradient = layer.module.weight, Distribution()
    if weight.grad is not None:
        weight_gradient.add(weight.grad / examples)
    seen = (layer.activation, layer.pre_activation, layer.gradient, weight_gradient)
    distributions = dict(zip(QUANTITIES, seen, strict=True))
    entry: dict[str, Any] = {
        name: found for name, d in distributions.items() if (found := d.summary())
    }
    assert layer.alive is not None
    values = layer.activation.count + layer.activation.not_finite
    entry |= {
        "saturated": rounded(layer.saturated / values),
        "dead": rounded(1 - int(layer.alive.sum()) / len(layer.alive)),
    }
    if broken := [name for name, distribution in distributions.items() if distribution.not_finite]:
        entry["not_finite"] = broken
    elif layer.slopes is not None:
        entry["jacobian"] = rounded(_mean_singular_value(weight.detach(), layer.slopes))
    return entry


def _mean_singular_value(weight: Tensor, slopes: Tensor) -> float:
    """Of diag(slopes) W for each row of slopes. The Gram matrix's eigenvalues are quicker than an SVD."""
    means = []
    for row in slopes:
        jacobian = row[:, None] * weight
        size = jacobian.abs().max().clamp(min=1e-30)  # Squares would overflow or vanish.
        wide = (jacobian if len(jacobian) <= jacobian.shape[1] else jacobian.T) / size
        means.append(
            float(torch.linalg.eigvalsh(wide @ wide.T).clamp(min=0).sqrt().mean()) * float(size)
        )
    return sum(means) / len(means)


class _LocalBatchNorm(nn.modules.batchnorm._BatchNorm):
    def _check_input_dim(self, input: Tensor) -> None:
        """Any rank will do."""


def _copy_for_one_process(model: nn.Module) -> nn.Module:
    """SyncBN becomes plain BN in the copy, or it would wait for processes that are not probing."""
    stand_ins: dict[int, Any] = {}
    for module in model.modules():
        if isinstance(module, nn.SyncBatchNorm | NaiveSyncBatchNorm):
            local = _LocalBatchNorm(
                module.num_features, module.eps, affine=False, track_running_stats=False
            )
            local.weight, local.bias = copy.deepcopy((module.weight, module.bias))
            stand_ins[id(module)] = local
    return copy.deepcopy(model, stand_ins)
