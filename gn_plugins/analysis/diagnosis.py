"""Names the layers that are dead, saturated, without gradient or not finite."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from detectron2.modeling import FPN
from detectron2.modeling.backbone import resnet
from pytorchvideo.models.resnet import BottleneckBlock
from torch import nn

from ..errors import capped

_DEAD_SHARE = 0.95
# The deep layers of a pre-trained net are selective, so a few examples leave most of their channels silent.
_FEW_EXAMPLES, _DEAD_SHARE_FOR_FEW = 100, 0.99
_SATURATED_SHARE = 0.9
_GRADIENT_RATIO = 1e-5
# A detector's predictors start near zero, and small objects send little gradient to its last stage.
_DETECTOR_GRADIENT_RATIO = 1e-7
_CLOSED_GAMMA = 0.05

# Each kind of finding, with what it means and what to try.
FINDINGS = {
    "not finite": (
        "values are infinite or NaN, starting in the first layer named",
        "Lower SOLVER.BASE_LR or lengthen SOLVER.WARMUP_ITERS.",
    ),
    "dead": (
        "all or nearly all channels are zero for every monitored example",
        "Lower SOLVER.BASE_LR, lengthen SOLVER.WARMUP_ITERS, or add a norm.",
    ),
    "saturated": (
        f"{_SATURATED_SHARE:.0%} or more of the outputs lie at an end of the non-linearity's range",
        "Use tanh or softsign with normalised initialisation, or lower SOLVER.BASE_LR.",
    ),
    "no gradient": (
        f"the weights' gradient is at most {_GRADIENT_RATIO:g} of the largest layer's",
        "Fix any dead or saturated layer first; otherwise change the initialisation or add a norm.",
    ),
}


def diagnose(layers: Mapping[str, Mapping[str, Any]], examples: int) -> dict[str, list[str]]:
    """The layers of one probe that show each fault, in forward order."""
    forward = [
        name for name, layer in layers.items() if "activation" in layer.get("not_finite", ())
    ]
    # One such value spreads to every gradient, and makes all other figures meaningless.
    if broken := forward or [
        name for name, layer in reversed(list(layers.items())) if "not_finite" in layer
    ]:
        return {"not finite": broken}
    sizes = {
        name: math.hypot(layer["weight_gradient"]["mean"], layer["weight_gradient"]["std"])
        for name, layer in layers.items()
        if "weight_gradient" in layer
    }
    detects = any(name.startswith("roi_heads.") for name in layers)
    least = max(sizes.values(), default=0) * (
        _DETECTOR_GRADIENT_RATIO if detects else _GRADIENT_RATIO
    )
    dead_share = _DEAD_SHARE_FOR_FEW if examples < _FEW_EXAMPLES else _DEAD_SHARE
    findings = {
        "dead": [name for name, layer in layers.items() if layer["dead"] >= dead_share],
        "saturated": [
            name for name, layer in layers.items() if layer["saturated"] >= _SATURATED_SHARE
        ],
        "no gradient": [
            name for name in sizes if sizes[name] <= least and "exempt" not in layers[name]
        ],
    }
    return {kind: names for kind, names in findings.items() if names}


def describe(kind: str, names: Sequence[str]) -> str:
    meaning, remedy = FINDINGS[kind]
    return f"{kind}: {capped(names, 3)} ({meaning}). {remedy}"


def exemptions(model: nn.Module) -> dict[nn.Module, str]:
    """The modules that may rightly get little or no gradient, and why."""
    exempt: dict[nn.Module, str] = {}
    for name, module in model.named_modules():
        if isinstance(module, FPN):
            # A level learns only from objects and sampled anchors of its own size.
            levels = [part for part in module.children() if part is not module.bottom_up]
            exempt |= {layer: "depends on the probe" for part in levels for layer in part.modules()}
        elif name.endswith(("anchor_deltas", "bbox_pred")):
            exempt[module] = "depends on the probe"
        branch, last_norm = _residual_branch(module)
        if last_norm is not None and last_norm.weight.abs().max() < _CLOSED_GAMMA:
            exempt |= dict.fromkeys(branch, "zero gamma")
    for module in model.modules():
        if (
            isinstance(weight := getattr(module, "weight", None), nn.Parameter)
            and not weight.requires_grad
        ):
            exempt[module] = "frozen"
    return exempt


def _residual_branch(block: Any) -> tuple[list[nn.Module], Any]:
    """The layers that a block's last gamma multiplies, and that norm."""
    if isinstance(block, BottleneckBlock):
        return list(block.children()), block.norm_c
    if isinstance(block, resnet.BasicBlock | resnet.BottleneckBlock | resnet.DeformBottleneckBlock):
        last = block.conv3 if hasattr(block, "conv3") else block.conv2
        branch = [layer for layer in block.children() if layer is not block.shortcut]
        return branch, last.norm if hasattr(last.norm, "weight") else None
    return [], None
