"""Names the layers that are dead, saturated, without gradient or not finite."""

import math
from collections.abc import Sequence

from detectron2.modeling import FPN
from detectron2.modeling.backbone import resnet
from pytorchvideo.models.resnet import BottleneckBlock
from torch import nn

from ..errors import capped
from ..files import Json

_DEAD_SHARE = 0.95
# A pre-trained net's deep layers are selective, so a few examples leave most channels silent.
_FEW_EXAMPLES = 100
_DEAD_SHARE_FOR_FEW = 0.99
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


def diagnose(layers: dict[str, Json], examples: int) -> dict[str, list[str]]:
    """Returns the layers of one probe that show each of ``FINDINGS``, in forward order."""
    # One such value spreads to every gradient, and makes all other figures meaningless.
    broken = [name for name in layers if "not_finite" in layers[name]]
    if broken:
        forward = [name for name in broken if "activation" in layers[name]["not_finite"]]
        return {"not finite": forward or broken[::-1]}

    sizes = {}
    for name, layer in layers.items():
        if "weight_gradient" in layer:
            gradient = layer["weight_gradient"]
            sizes[name] = math.hypot(gradient["mean"], gradient["std"])
    is_detector = any(name.startswith("roi_heads.") for name in layers)
    ratio = _DETECTOR_GRADIENT_RATIO if is_detector else _GRADIENT_RATIO
    least = ratio * max(sizes.values(), default=0)
    dead_share = _DEAD_SHARE_FOR_FEW if examples < _FEW_EXAMPLES else _DEAD_SHARE
    findings = {
        "dead": [name for name in layers if layers[name]["dead"] >= dead_share],
        "saturated": [name for name in layers if layers[name]["saturated"] >= _SATURATED_SHARE],
        "no gradient": [
            name for name in sizes if sizes[name] <= least and "exempt" not in layers[name]
        ],
    }
    return {kind: names for kind, names in findings.items() if names}


def describe(kind: str, names: Sequence[str]) -> str:
    """Returns a log line for one of ``FINDINGS``, with the names of its layers and the remedy."""
    meaning, remedy = FINDINGS[kind]
    return f"{kind}: {capped(names, 3)} ({meaning}). {remedy}"


def exemptions(model: nn.Module) -> dict[nn.Module, str]:
    """The modules that may rightly get little or no gradient, and why."""
    exempt: dict[nn.Module, str] = {}
    for name, module in model.named_modules():
        if isinstance(module, FPN):
            # A level learns only from objects and sampled anchors of its own size.
            for part in module.children():
                if part is not module.bottom_up:
                    exempt |= dict.fromkeys(part.modules(), "depends on the probe")
        elif name.endswith(("anchor_deltas", "bbox_pred")):
            exempt[module] = "depends on the probe"
        branch, last_norm = _residual_branch(module)
        gamma = getattr(last_norm, "weight", None)
        if gamma is not None and gamma.abs().max() < _CLOSED_GAMMA:
            exempt |= dict.fromkeys(branch, "zero gamma")
    for module in model.modules():
        weight = getattr(module, "weight", None)
        if isinstance(weight, nn.Parameter) and not weight.requires_grad:
            exempt[module] = "frozen"
    return exempt


def _residual_branch(block: nn.Module) -> tuple[list[nn.Module], nn.Module | None]:
    """The layers that a block's last gamma multiplies, and that norm."""
    if isinstance(block, BottleneckBlock):
        return list(block.children()), block.norm_c
    if isinstance(block, resnet.BasicBlock | resnet.BottleneckBlock | resnet.DeformBottleneckBlock):
        last = getattr(block, "conv3", block.conv2)
        branch = [layer for layer in block.children() if layer is not block.shortcut]
        return branch, last.norm
    return [], None
