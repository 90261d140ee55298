"""From a NORM string, MODEL.GN and MODEL.BN to norm layers."""

from collections.abc import Callable
from functools import partial
from typing import Any

from detectron2.config import CfgNode
from detectron2.layers import get_norm
from torch import nn

from ..errors import InputError
from ..layers import BatchRenorm, FrozenBatchNorm, GroupNorm, SubBatchNorm, WeightNormGain
from .norm_settings import GROUP_NORMS, check_norm_settings

NormFactory = Callable[[int], nn.Module]

_VIDEO_NORMS: dict[str, NormFactory] = {
    "BN": nn.BatchNorm3d,
    "FrozenBN": FrozenBatchNorm,
    "SyncBN": nn.SyncBatchNorm,
}


def norm_2d(cfg: CfgNode, name: str) -> NormFactory | str:
    """What detectron2's modules take as ``norm``. No norm stays ``""``, which keeps the conv biases."""
    check_norm_settings(cfg)
    if name == "WN":
        return WeightNormGain
    return _any_rank_factory(cfg, name) or (partial(get_norm, name) if name else "")


def norm_3d(cfg: CfgNode, name: str) -> NormFactory:
    check_norm_settings(cfg)
    factory = _any_rank_factory(cfg, name) or _VIDEO_NORMS.get(name)
    if factory is None:
        choices = ", ".join([*GROUP_NORMS, "BR", *_VIDEO_NORMS])
        raise InputError(f"MODEL.RESNETS.NORM is {name!r}; I3D takes one of {choices}")
    return factory


def has_batch_statistics(model: nn.Module) -> bool:
    return any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules())


def require_divisible(part: nn.Module, prefix: str) -> None:
    """Raise for the first layer of a freshly built ``part`` whose channels do not divide."""
    for name, module in part.named_modules(prefix=prefix):
        if isinstance(module, _Indivisible):
            raise InputError(
                f"{name}: {module.reason}. Change MODEL.GN.NUM_GROUPS or MODEL.GN.CHANNELS_PER_GROUP."
            )


class _Indivisible(nn.Module):
    """Stands in for a norm that cannot be built, because a layer has no name until its parent exists."""

    def __init__(self, reason: str) -> None:
        super().__init__()
        self.reason = reason


def _any_rank_factory(cfg: CfgNode, name: str) -> NormFactory | None:
    """None where the library's own layer does the job."""
    settings = cfg.MODEL.BN
    if name in GROUP_NORMS:
        return _group_norm_factory(cfg, name)
    if name == "BR":
        return partial(
            BatchRenorm, batch=settings.BATCH, r_max=settings.RENORM_R_MAX, d_max=settings.RENORM_D_MAX
        )
    if name == "BN" and settings.BATCH:
        return partial(SubBatchNorm, batch=settings.BATCH)
    return None


def _group_norm_factory(cfg: CfgNode, name: str) -> NormFactory:
    settings = cfg.MODEL.GN
    per_group = 1 if name == "IN" else settings.CHANNELS_PER_GROUP
    if name == "LN":
        grouping: dict[str, Any] = {"num_groups": 1}
    elif per_group:
        grouping = {"channels_per_group": per_group}
    else:
        grouping = {"num_groups": settings.NUM_GROUPS}

    def build(channels: int) -> nn.Module:
        try:
            return GroupNorm(num_channels=channels, eps=settings.EPS, **grouping)
        except InputError as error:
            return _Indivisible(str(error))

    return build
