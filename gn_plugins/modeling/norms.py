"""From a NORM string to norm layers."""

from detectron2.config import CfgNode
from torch import nn

from ..errors import InputError
from .norm_settings import check_norm_settings
from .norm_table import NORMS, Indivisible, NormFactory


def norm_2d(cfg: CfgNode, name: str) -> NormFactory | str:
    """Returns the named norm as detectron2's modules take it. ``""`` stays as it is, so convs keep a bias."""
    check_norm_settings(cfg)
    return (name and NORMS[name].build(cfg, 2)) or ""


def norm_3d(cfg: CfgNode, name: str) -> NormFactory:
    check_norm_settings(cfg)
    factories = {known: factory for known, norm in NORMS.items() if (factory := norm.build(cfg, 3))}
    if name not in factories:
        raise InputError(f"MODEL.RESNETS.NORM is {name!r}; I3D takes one of {', '.join(factories)}")
    return factories[name]


def has_batch_statistics(model: nn.Module) -> bool:
    return any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules())


def require_divisible(part: nn.Module, prefix: str) -> None:
    """Raise for the first layer of a freshly built ``part`` whose channels do not divide."""
    for name, module in part.named_modules(prefix=prefix):
        if isinstance(module, Indivisible):
            raise InputError(
                f"{name}: {module.reason}. Change MODEL.GN.NUM_GROUPS or MODEL.GN.CHANNELS_PER_GROUP."
            )
