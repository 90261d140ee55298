"""The norms that a NORM key can name."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from detectron2.config import CfgNode
from detectron2.layers import get_norm
from torch import nn

from ..errors import InputError
from ..layers import BatchRenorm, FrozenBatchNorm, GroupNorm, SubBatchNorm, WeightNormGain
from ..layers.group_norm import wide_groups

# From a channel count to a layer.
NormFactory = Callable[[int], nn.Module]
# From the config and the number of spatial dimensions, 2 or 3. None if the norm has no such form.
NormBuilder = Callable[[CfgNode, int], NormFactory | None]

# What BN converts to most faithfully: GN in wide groups, after a conv that has a bias.
WIDE_GN = "WideGN"
GROUP_NORMS = ("GN", "LN", "IN", WIDE_GN)
BATCH_NORMS = ("BN", "BR", "FrozenBN", "SyncBN", "nnSyncBN", "naiveSyncBN", "naiveSyncBN_N")


@dataclass(frozen=True)
class Norm:
    build: NormBuilder
    # Whether detectron2's own builders make the same layer of this name.
    in_detectron2: bool = False


NORMS: dict[str, Norm] = {}


def register_norm(name: str) -> Callable[[NormBuilder], NormBuilder]:
    """Returns a decorator that adds a norm, which any NORM key of the config can then select by ``name``.

    The decorated function takes the config and the number of spatial dimensions. It returns a function from
    a channel count to a layer.
    """

    def register(build: NormBuilder) -> NormBuilder:
        NORMS[name] = Norm(build)
        return build

    return register


class Indivisible(nn.Module):
    """Stands in for a norm that cannot be built, because a layer has no name until its parent exists."""

    def __init__(self, reason: str) -> None:
        super().__init__()
        self.reason = reason


def group_norm(num_groups: int = 32, channels_per_group: int = 0, eps: float = 1e-5) -> NormFactory:
    """What detectron2's modules take as ``norm``, for a Python config or a model built by hand."""
    grouping = (
        {"channels_per_group": channels_per_group}
        if channels_per_group
        else {"num_groups": num_groups}
    )
    return partial(_group_norm, eps=eps, **grouping)


def _group_norm(channels: int, **options: Any) -> nn.Module:
    try:
        return GroupNorm(num_channels=channels, **options)
    except InputError as error:
        return Indivisible(str(error))


def _wide_group_norm(channels: int, eps: float) -> nn.Module:
    norm: Any = GroupNorm(wide_groups(channels), channels, eps)
    norm.needs_conv_bias = True
    return norm


def _batch_renorm(cfg: CfgNode, _: int) -> NormFactory:
    own = cfg.MODEL.BN
    return partial(BatchRenorm, batch=own.BATCH, r_max=own.RENORM_R_MAX, d_max=own.RENORM_D_MAX)


def _stock(name: str, in_3d: NormFactory | None = None) -> Norm:
    def build(cfg: CfgNode, dimensions: int) -> NormFactory | None:
        if name == "BN" and cfg.MODEL.BN.BATCH:
            return partial(SubBatchNorm, batch=cfg.MODEL.BN.BATCH)
        return partial(get_norm, name) if dimensions == 2 else in_3d

    return Norm(build, in_detectron2=True)


NORMS.update(
    GN=Norm(
        lambda cfg, _: group_norm(
            cfg.MODEL.GN.NUM_GROUPS, cfg.MODEL.GN.CHANNELS_PER_GROUP, cfg.MODEL.GN.EPS
        ),
        True,
    ),
    LN=Norm(lambda cfg, _: group_norm(1, eps=cfg.MODEL.GN.EPS)),
    IN=Norm(lambda cfg, _: group_norm(channels_per_group=1, eps=cfg.MODEL.GN.EPS)),
    WideGN=Norm(lambda cfg, _: partial(_wide_group_norm, eps=cfg.MODEL.GN.EPS)),
    BN=_stock("BN", nn.BatchNorm3d),
    BR=Norm(_batch_renorm),
    WN=Norm(lambda _, dimensions: WeightNormGain if dimensions == 2 else None),
    FrozenBN=_stock("FrozenBN", FrozenBatchNorm),
    SyncBN=_stock("SyncBN", nn.SyncBatchNorm),
    **{name: _stock(name) for name in ("nnSyncBN", "naiveSyncBN", "naiveSyncBN_N")},
)
