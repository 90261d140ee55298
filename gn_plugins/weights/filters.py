"""Weight standardization and WN, which change what a conv computes but none of its tensors' names."""

from detectron2.config import CfgNode
from torch import Tensor, nn

from ..errors import InputError
from ..layers import WeightNormGain
from ..modeling.backbones.traits import traits_of
from .contents import Weights
from .rename import canonical_layer

STANDARDIZATION = "MODEL.WEIGHT_STANDARDIZATION"


def weight_norms(model: nn.Module) -> list[str]:
    return [
        canonical_layer(name)
        for name, layer in model.named_modules()
        if isinstance(layer, WeightNormGain)
    ]


def require_same_standardization(weights: Weights, cfg: CfgNode) -> None:
    wanted = cfg.MODEL.get("WEIGHT_STANDARDIZATION", False)
    if weights.standardized is None or weights.standardized == wanted:
        return
    if wanted:
        raise InputError(
            f"{weights.source} was trained without weight standardization, so under {STANDARDIZATION} its "
            "convs would compute something else. Set that to False, or use weights trained with it."
        )
    remedy = (
        f"Set {STANDARDIZATION} True, or use"
        if traits_of(cfg).standardizes
        else "This model lacks it: use"
    )
    raise InputError(
        f"{weights.source} was trained with weight standardization. {remedy} other weights."
    )


def require_same_weight_norms(
    weights: Weights, model: nn.Module, chosen: dict[str, Tensor]
) -> None:
    for name in sorted({*weights.weight_norms} ^ {*weight_norms(model)}):
        if f"{name}.weight" in chosen:
            has_it, lacks_it = weights.source, "the model"
            if name not in weights.weight_norms:
                has_it, lacks_it = lacks_it, has_it
            raise InputError(
                f"{name} is WN in {has_it} but not in {lacks_it}. Set that part's NORM to match."
            )
