"""Follows each conv and linear layer through its norm and non-linearity, with module hooks."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from detectron2.layers import DeformConv, ModulatedDeformConv
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from .distribution import Distribution

_LAYERS = (nn.modules.conv._ConvNd, nn.Linear, DeformConv, ModulatedDeformConv)
_RANGES = {nn.Sigmoid: (0, 1), nn.Tanh: (-1, 1), nn.Softsign: (-1, 1)}
_NON_LINEARITIES = (nn.ReLU, *_RANGES)
# An output is saturated within this share of its range from either end.
_SATURATION_MARGIN = 0.1
_JACOBIAN_EXAMPLES = 2


@dataclass
class Layer:
    """What has been seen of one layer, over all its calls."""

    module: Any
    pre_activation: Distribution = field(default_factory=Distribution)
    activation: Distribution = field(default_factory=Distribution)
    gradient: Distribution = field(default_factory=Distribution)
    saturated: int = 0
    # Whether each channel has ever been other than zero.
    alive: Tensor | None = None
    # Of a linear layer with a bounded non-linearity: its slopes for a few examples.
    slopes: Tensor | None = None


@dataclass
class _Call:
    layer: Layer
    # The furthest that the layer's output has been followed.
    output: Tensor
    non_linearity: nn.Module | None = None


class LayerWatch(TorchFunctionMode):
    """Hooks into ``model`` for good, so give it a copy. Run each forward pass within ``with watch:``."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.layers: dict[str, Layer] = {}  # In the order of their first calls.
        self._calls: list[_Call] = []
        for name, module in list(model.named_modules()):
            if isinstance(module, _LAYERS):
                self._watch(name, module)
            elif not any(module.children()) and not isinstance(
                module, nn.modules.dropout._DropoutNd
            ):
                module.register_forward_hook(self._follow)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Hooks cannot see a ReLU that is called as a function."""
        output = func(*args, **(kwargs or {}))
        if (
            func in (F.relu, torch.relu, Tensor.relu)
            and args
            and (call := self._source_of(args[0]))
        ):
            call.output = output
        return output

    def __exit__(self, *error: Any) -> None:
        """Outputs are read only now, because detectron2's blocks add the residual and the ReLU in place."""
        super().__exit__(*error)
        for call in self._calls:
            layer, values = call.layer, call.output.detach()
            layer.activation.add(values)
            channels = values.dim() - 1 if isinstance(layer.module, nn.Linear) else 1
            others = [dim for dim in range(values.dim()) if dim != channels]
            alive = (values.amax(others) != 0) | (values.amin(others) != 0)
            layer.alive = alive if layer.alive is None else layer.alive | alive
            if type(call.non_linearity) in _RANGES:
                low, high = _RANGES[type(call.non_linearity)]  # type: ignore[index]
                margin = _SATURATION_MARGIN * (high - low)
                layer.saturated += int(((values < low + margin) | (values > high - margin)).sum())
        self._calls.clear()

    def _watch(self, name: str, module: Any) -> None:
        if not hasattr(module, "norm"):
            module.register_forward_hook(lambda _, __, output: self._begin(name, module, output))
            return
        # detectron2's convs hold their norm and ReLU, so the plain output shows only as the norm's input.
        if module.norm is None:
            module.norm = nn.Identity()
        module.norm.register_forward_pre_hook(
            lambda _, inputs: self._begin(name, module, inputs[0])
        )
        module.register_forward_hook(partial(self._leave, name))

    def _begin(self, name: str, module: nn.Module, output: Tensor) -> None:
        if not output.numel():  # A head without RoIs.
            return
        if name not in self.layers:
            self.layers[name] = Layer(module)
        layer = self.layers[name]
        layer.pre_activation.add(output)
        if output.requires_grad:
            output.register_hook(layer.gradient.add)
        self._calls.append(_Call(layer, output))

    def _leave(self, name: str, _: nn.Module, __: Any, output: Tensor) -> None:
        if output.numel() and self._calls and self._calls[-1].layer is self.layers.get(name):
            self._calls[-1].output = output

    def _source_of(self, tensor: Tensor) -> _Call | None:
        return next((call for call in reversed(self._calls) if call.output is tensor), None)

    def _follow(self, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        """A norm or a non-linearity takes the place of the output that it was given."""
        if not (inputs and self._calls and isinstance(output, Tensor)):
            return
        non_linear = isinstance(module, _NON_LINEARITIES)
        # The ReLU of a pytorchvideo block is given a sum, which belongs to the block's last conv.
        call = self._source_of(inputs[0]) or (self._calls[-1] if non_linear else None)
        if call is None or call.non_linearity is not None or call.output.shape != output.shape:
            return
        call.output, call.non_linearity = output, module if non_linear else None
        if (
            type(module) in _RANGES
            and isinstance(call.layer.module, nn.Linear)
            and call.layer.slopes is None
        ):
            examples = inputs[0][:_JACOBIAN_EXAMPLES].detach().requires_grad_()
            (call.layer.slopes,) = torch.autograd.grad(module.forward(examples).sum(), examples)
