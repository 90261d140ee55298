"""From a NORM string to norm layers."""

from functools import partial

from detectron2.config import CfgNode
from torch import nn

from ..errors import InputError
from .norm_settings import check_norm_settings
from .norm_table import NORMS, NormFactory


def norm_2d(cfg: CfgNode, name: str, part: str = "the model") -> NormFactory | str:
    """Checks the config's norm settings, and returns a norm as detectron2's modules take it.

    Args:
        cfg: The config, whose ``MODEL.GN`` and ``MODEL.BN`` keys apply.
        name: A NORM value, such as "GN".
        part: What the layers are for, as an error should name it.

    Returns:
        A function from a channel count to a layer. ``""`` stays as it is, so convs keep a bias.
    """
    check_norm_settings(cfg)
    factory = name and NORMS[name](cfg, 2)
    if not factory:
        return ""
    return partial(norm_in, part, factory)


def norm_3d(cfg: CfgNode, name: str) -> NormFactory:
    """Like ``norm_2d``, for input (N, C, T, H, W). Raises for a norm that has no 3D form."""
    check_norm_settings(cfg)
    names = [known for known, build in NORMS.items() if build(cfg, 3)]
    factory = name in names and NORMS[name](cfg, 3)
    if not factory:
        raise InputError(f"MODEL.RESNETS.NORM is {name!r}; I3D takes one of {', '.join(names)}")
    return partial(norm_in, "the I3D", factory)


def has_batch_statistics(model: nn.Module) -> bool:
    """Whether ``model`` has BN that is not frozen, so that samples affect each other."""
    return any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules())


def norm_in(part: str, factory: NormFactory, channels: int) -> nn.Module:
    """Builds a norm layer. If its channels do not divide, the error names ``part`` and the keys."""
    try:
        return factory(channels)
    except InputError as error:
        raise InputError(
            f"In {part}, {error}. Change MODEL.GN.NUM_GROUPS or MODEL.GN.CHANNELS_PER_GROUP."
        ) from None
