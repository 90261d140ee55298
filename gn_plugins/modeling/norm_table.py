"""The norms that a NORM key can name."""

from collections.abc import Callable
from functools import partial
from typing import Any

from detectron2.config import CfgNode
from detectron2.layers import get_norm
from torch import nn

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
# The names of which detectron2's own builders make the same layer.
DETECTRON2_NORMS = {"GN", *BATCH_NORMS} - {"BR"}


def register_norm(name: str) -> Callable[[NormBuilder], NormBuilder]:
    """Returns a decorator that adds a norm, which any NORM key of the config can then select.

    The decorated function takes the config and the number of spatial dimensions. It returns a
    function from a channel count to a layer.

    Args:
        name: The NORM value that selects it.
    """

    def register(build: NormBuilder) -> NormBuilder:
        NORMS[name] = build
        DETECTRON2_NORMS.discard(name)
        return build

    return register


def group_norm(num_groups: int = 32, channels_per_group: int = 0, eps: float = 1e-5) -> NormFactory:
    """Returns GN as detectron2's modules take ``norm``, for a Python config or a model in code.

    Args:
        num_groups: The number of groups in every layer.
        channels_per_group: If above 0, sets the size of the groups instead of their number.
        eps: Added to the variance.
    """
    if channels_per_group:
        return partial(GroupNorm, None, eps=eps, channels_per_group=channels_per_group)
    return partial(GroupNorm, num_groups, eps=eps)


def configured_group_norm(cfg: CfgNode, dimensions: int = 2) -> NormFactory:
    """Returns the GN of ``MODEL.GN``, which is the same in any number of dimensions."""
    settings = cfg.MODEL.GN
    return group_norm(settings.NUM_GROUPS, settings.CHANNELS_PER_GROUP, settings.EPS)


def _wide_group_norm(channels: int, eps: float) -> nn.Module:
    norm: Any = GroupNorm(wide_groups(channels), channels, eps)
    norm.needs_conv_bias = True
    return norm


def _batch_renorm(cfg: CfgNode, dimensions: int) -> NormFactory:
    bn = cfg.MODEL.BN
    return partial(BatchRenorm, batch=bn.BATCH, r_max=bn.RENORM_R_MAX, d_max=bn.RENORM_D_MAX)


def _stock(name: str, in_3d: NormFactory | None = None) -> NormBuilder:
    def build(cfg: CfgNode, dimensions: int) -> NormFactory | None:
        if name == "BN" and cfg.MODEL.BN.BATCH:
            return partial(SubBatchNorm, batch=cfg.MODEL.BN.BATCH)
        if dimensions == 2:
            return partial(get_norm, name)
        return in_3d

    return build


NORMS: dict[str, NormBuilder] = {
    "GN": configured_group_norm,
    "LN": lambda cfg, _: group_norm(1, eps=cfg.MODEL.GN.EPS),
    "IN": lambda cfg, _: group_norm(channels_per_group=1, eps=cfg.MODEL.GN.EPS),
    WIDE_GN: lambda cfg, _: partial(_wide_group_norm, eps=cfg.MODEL.GN.EPS),
    "BN": _stock("BN", nn.BatchNorm3d),
    "BR": _batch_renorm,
    "WN": lambda _, dimensions: WeightNormGain if dimensions == 2 else None,
    "FrozenBN": _stock("FrozenBN", FrozenBatchNorm),
    "SyncBN": _stock("SyncBN", nn.SyncBatchNorm),
    "nnSyncBN": _stock("nnSyncBN"),
    "naiveSyncBN": _stock("naiveSyncBN"),
    "naiveSyncBN_N": _stock("naiveSyncBN_N"),
}
