"""Weight standardization and WN, which change what a conv computes but none of its tensors' names."""

import re
from statistics import median

from detectron2.config import CfgNode
from torch import Tensor, nn

from ..errors import InputError
from ..layers import WeightNormGain
from ..modeling.i3d import takes_clips
from .contents import Weights
from .rename import canonical_layer, is_resnet

STANDARDIZATION = "MODEL.WEIGHT_STANDARDIZATION"

# Of `_mean_power`, which is 1 for random filters and above that for most trained ones.
_CENTRED = 0.01


def weight_norms(model: nn.Module) -> list[str]:
    return [
        canonical_layer(name) for name, layer in model.named_modules() if isinstance(layer, WeightNormGain)
    ]


def looks_standardized(file_name: str, tensors: dict[str, Tensor]) -> bool:
    """Whether a foreign GN ResNet that says nothing about it was trained with weight standardization.

    Such files are published as ``*gn_ws*``. And a standardized filter's mean gets no gradient,
    so over a long training weight decay takes it to zero.
    """
    if re.search(r"gn[-_+]ws(?![a-z])", file_name, re.IGNORECASE):
        return True
    powers = [_mean_power(t) for name, t in tensors.items() if is_resnet(name) and t.dim() == 4]
    return bool(powers) and median(powers) < _CENTRED


def require_same_standardization(weights: Weights, cfg: CfgNode) -> None:
    wanted = cfg.MODEL.get("WEIGHT_STANDARDIZATION", False)
    if weights.standardized is None or weights.standardized == wanted:
        return
    if wanted:
        raise InputError(
            f"{weights.source} was trained without weight standardization, so under {STANDARDIZATION} its "
            "convs would compute something else. Set that to False, or use weights trained with it."
        )
    remedy = "I3D does not have it: use" if takes_clips(cfg) else f"Set {STANDARDIZATION} True, or use"
    raise InputError(f"{weights.source} was trained with weight standardization. {remedy} other weights.")


def require_same_weight_norms(weights: Weights, model: nn.Module, chosen: dict[str, Tensor]) -> None:
    for name in sorted({*weights.weight_norms} ^ {*weight_norms(model)}):
        if f"{name}.weight" in chosen:
            has_it, lacks_it = weights.source, "the model"
            if name not in weights.weight_norms:
                has_it, lacks_it = lacks_it, has_it
            raise InputError(
                f"{name} is WN in {has_it} but not in {lacks_it}. Set that part's NORM to match."
            )


def _mean_power(filters: Tensor) -> float:
    """The filters' squared means, over what chance would give."""
    flat = filters.flatten(1).float()
    return float(flat.sum(dim=1).square().sum() / flat.square().sum())
