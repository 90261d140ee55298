"""Weight standardization and WN, which change what a conv computes but not its tensors' names."""

from detectron2.config import CfgNode
from torch import Tensor, nn

from ..errors import InputError
from ..layers import WeightNormGain
from ..modeling.backbones.traits import traits_of
from .contents import Weights
from .provenance import STANDARDIZATION
from .rename import canonical_layer


def weight_norms(model: nn.Module) -> list[str]:
    """Returns the canonical names of the layers that are WN's gains."""
    return [
        canonical_layer(name)
        for name, layer in model.named_modules()
        if isinstance(layer, WeightNormGain)
    ]


def require_same_standardization(weights: Weights, cfg: CfgNode) -> None:
    """Raises ``InputError`` if only one of the weights and the config standardizes its filters."""
    wanted = cfg.MODEL.WEIGHT_STANDARDIZATION
    if weights.standardized is None or weights.standardized == wanted:
        return
    if wanted:
        raise InputError(
            f"{weights.source} was trained without weight standardization, so under "
            f"{STANDARDIZATION} its convs would compute something else. Set that to False, or use "
            "weights trained with it."
        )
    remedy = "This model lacks it: use"
    if traits_of(cfg).standardizes:
        remedy = f"Set {STANDARDIZATION} True, or use"
    raise InputError(
        f"{weights.source} was trained with weight standardization. {remedy} other weights."
    )


def require_same_weight_norms(
    weights: Weights, model: nn.Module, chosen: dict[str, Tensor]
) -> None:
    """Raises ``InputError`` if a layer among ``chosen`` is WN in only the weights or the model."""
    for name in sorted({*weights.weight_norms} ^ {*weight_norms(model)}):
        if f"{name}.weight" in chosen:
            where = f"the model but not in {weights.source}"
            if name in weights.weight_norms:
                where = f"{weights.source} but not in the model"
            raise InputError(f"{name} is WN in {where}. Set that part's NORM to match.")
