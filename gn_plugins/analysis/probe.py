"""Passes a fixed batch forward and backward through a copy of a model, and summarises each layer.

Module hooks follow each conv and linear layer through its norm and non-linearity.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from detectron2.layers import DeformConv, ModulatedDeformConv, NaiveSyncBatchNorm
from detectron2.utils.events import EventStorage
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ..data.records import Sample
from ..files import Json
from ..seeding import seeded
from .diagnosis import diagnose, exemptions
from .distribution import Distribution, rounded
from .monitor_file import QUANTITIES

_LAYERS = (nn.modules.conv._ConvNd, nn.Linear, DeformConv, ModulatedDeformConv)
_RANGES: dict[type, tuple[int, int]] = {nn.Sigmoid: (0, 1), nn.Tanh: (-1, 1), nn.Softsign: (-1, 1)}
_NON_LINEARITIES = (nn.ReLU, *_RANGES)
# An output is saturated within this share of its range from either end.
_SATURATION_MARGIN = 0.1
_JACOBIAN_EXAMPLES = 2


@dataclass
class _LayerStats:
    """What has been seen of one layer, over all its calls."""

    module: Any
    pre_activation: Distribution = field(default_factory=Distribution)
    activation: Distribution = field(default_factory=Distribution)
    gradient: Distribution = field(default_factory=Distribution)
    weight_gradient: Distribution = field(default_factory=Distribution)
    saturated: int = 0
    # Whether each channel has ever been other than zero.
    alive: Any = False
    # Of a linear layer with a bounded non-linearity: its slopes for a few examples.
    slopes: Tensor | None = None


@dataclass
class _Call:
    layer: _LayerStats
    # The furthest that the layer's output has been followed.
    output: Tensor
    non_linearity: nn.Module | None = None


class _LayerRecorder(TorchFunctionMode):
    """Hooks into ``model`` for good, so give it a copy. Run each forward pass within ``with``."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.layers: dict[str, _LayerStats] = {}  # In the order of their first calls.
        self._calls: list[_Call] = []
        for name, module in list(model.named_modules()):
            if isinstance(module, _LAYERS):
                self._hook_layer(name, module)
            elif not any(module.children()) and not isinstance(
                module, nn.modules.dropout._DropoutNd
            ):
                module.register_forward_hook(self._follow)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Hooks cannot see a ReLU that is called as a function."""
        output = func(*args, **(kwargs or {}))
        if func in (F.relu, torch.relu, Tensor.relu) and args:
            call = self._source_of(args[0])
            if call is not None:
                call.output = output
        return output

    def __exit__(self, *error: object) -> None:
        """Reads the outputs only now, since detectron2 adds the residual and the ReLU in place."""
        super().__exit__(*error)
        for call in self._calls:
            layer = call.layer
            values = call.output.detach()
            layer.activation.add(values)
            channels = values.dim() - 1 if isinstance(layer.module, nn.Linear) else 1
            others = [dim for dim in range(values.dim()) if dim != channels]
            layer.alive |= values.any(others)
            if type(call.non_linearity) in _RANGES:
                low, high = _RANGES[type(call.non_linearity)]
                margin = _SATURATION_MARGIN * (high - low)
                layer.saturated += int(((values < low + margin) | (values > high - margin)).sum())
        self._calls.clear()

    def _hook_layer(self, name: str, module: Any) -> None:
        if not hasattr(module, "norm"):
            module.register_forward_hook(lambda _, __, output: self._begin(name, module, output))
            return
        # detectron2's convs hold their norm and ReLU, so only the norm sees the plain output.
        if module.norm is None:
            module.norm = nn.Identity()
        module.norm.register_forward_pre_hook(
            lambda _, inputs: self._begin(name, module, inputs[0])
        )
        module.register_forward_hook(partial(self._leave, name))

    def _begin(self, name: str, module: nn.Module, output: Tensor) -> None:
        if not output.numel():  # A head without RoIs.
            return
        layer = self.layers.setdefault(name, _LayerStats(module))
        layer.pre_activation.add(output)
        if output.requires_grad:
            output.register_hook(layer.gradient.add)
        self._calls.append(_Call(layer, output))

    def _leave(self, name: str, _: nn.Module, __: object, output: Tensor) -> None:
        if output.numel() and self._calls and self._calls[-1].layer is self.layers.get(name):
            self._calls[-1].output = output

    def _source_of(self, tensor: Tensor) -> _Call | None:
        return next((call for call in reversed(self._calls) if call.output is tensor), None)

    def _follow(self, module: nn.Module, inputs: tuple[Tensor, ...], output: object) -> None:
        """A norm or a non-linearity takes the place of the output that it was given."""
        if not (inputs and self._calls and isinstance(output, Tensor)):
            return
        non_linear = isinstance(module, _NON_LINEARITIES)
        call = self._source_of(inputs[0])
        if call is None and non_linear:
            # The ReLU of a pytorchvideo block is given a sum, which belongs to its last conv.
            call = self._calls[-1]
        if call is None or call.non_linearity is not None or call.output.shape != output.shape:
            return
        call.output = output
        if non_linear:
            call.non_linearity = module
        layer = call.layer
        if type(module) in _RANGES and isinstance(layer.module, nn.Linear) and layer.slopes is None:
            examples = inputs[0][:_JACOBIAN_EXAMPLES].detach().requires_grad_()
            (layer.slopes,) = torch.autograd.grad(module.forward(examples).sum(), examples)


def probe(model: nn.Module, micro_batches: Sequence[Sequence[Sample]]) -> Json:
    """Measures every conv and linear layer. The model and torch's generators stay as they were.

    Args:
        model: In training mode, it takes a list of samples and returns a dict of losses.
        micro_batches: The samples, in the portions that the model is given.

    Returns:
        A line of monitor.json without its "iteration": "examples", "loss", "findings" and "layers".
    """
    replica = _copy_for_one_process(model).train()
    recorder = _LayerRecorder(replica)
    examples = sum(map(len, micro_batches))
    total = 0.0
    device = next(replica.parameters()).device
    with torch.compiler.set_stance("force_eager"), torch.enable_grad(), EventStorage():
        for samples in micro_batches:
            with seeded(samples[0].get("seed", 0), device):
                total += _forward_and_backward(replica, recorder, samples)
    exempt = exemptions(replica)
    layers = {}
    for name, layer in recorder.layers.items():
        layers[name] = _summary(layer, examples)
        if layer.module in exempt:
            layers[name]["exempt"] = exempt[layer.module]
    loss = rounded(total / examples) if math.isfinite(total) else None
    return {
        "examples": examples,
        "loss": loss,
        "findings": diagnose(layers, examples),
        "layers": layers,
    }


def _forward_and_backward(
    model: nn.Module, recorder: _LayerRecorder, samples: Sequence[Sample]
) -> float:
    try:
        with recorder:
            losses = model(samples)
    except FloatingPointError:  # detectron2's RPN raises this before any loss is computed.
        return math.nan
    # Summed over the examples, so that a gradient's size does not depend on how many there are.
    loss = torch.stack([*losses.values()]).sum() * len(samples)
    loss.backward()
    return loss.item()


def _summary(layer: _LayerStats, examples: int) -> Json:
    weight = layer.module.weight
    if weight.grad is not None:
        layer.weight_gradient.add(weight.grad / examples)
    entry: Json = {}
    broken = []
    for name in QUANTITIES:
        distribution = getattr(layer, name)
        summary = distribution.summary()
        if summary:
            entry[name] = summary
        if distribution.not_finite:
            broken.append(name)
    values = layer.activation.count + layer.activation.not_finite
    entry["saturated"] = rounded(layer.saturated / values)
    entry["dead"] = rounded(1 - int(layer.alive.sum()) / len(layer.alive))
    if broken:
        entry["not_finite"] = broken
    elif layer.slopes is not None:
        entry["jacobian"] = rounded(_mean_singular_value(weight.detach(), layer.slopes))
    return entry


def _mean_singular_value(weight: Tensor, slopes: Tensor) -> float:
    """Of diag(row) W, averaged over the rows of ``slopes``."""
    jacobians = slopes[:, :, None] * weight
    size = jacobians.abs().max().clamp(min=1e-30)  # Squares would overflow or vanish.
    wide = jacobians / size
    if len(weight) > weight.shape[1]:
        wide = wide.mT
    # The Gram matrix's eigenvalues are quicker than an SVD.
    singular_values = torch.linalg.eigvalsh(wide @ wide.mT).clamp(min=0).sqrt()
    return float(singular_values.mean()) * float(size)


class _LocalBatchNorm(nn.modules.batchnorm._BatchNorm):
    def _check_input_dim(self, input: Tensor) -> None:
        """Any rank will do."""


def _copy_for_one_process(model: nn.Module) -> nn.Module:
    """SyncBN becomes plain BN in the copy, or it would wait for processes that are not probing."""
    stand_ins: dict[int, nn.Module] = {}
    for module in model.modules():
        if isinstance(module, nn.SyncBatchNorm | NaiveSyncBatchNorm):
            local = _LocalBatchNorm(
                module.num_features, module.eps, affine=False, track_running_stats=False
            )
            local.weight, local.bias = copy.deepcopy((module.weight, module.bias))
            stand_ins[id(module)] = local
    return copy.deepcopy(model, stand_ins)
