"""Applies the config's GN settings to the parts that our builders did not make."""

from detectron2.config import CfgNode
from detectron2.layers import Conv2d, DeformConv, ModulatedDeformConv
from torch import nn

from ..layers.convs import replace_child
from ..layers.weight_norm import standardized
from .convs import NormedConv2d, adopt_convs
from .norm_table import configured_group_norm
from .norms import norm_in


def regroup(model: nn.Module, cfg: CfgNode) -> None:
    """Makes a model obey ``MODEL.GN`` and ``MODEL.WEIGHT_STANDARDIZATION``, whoever built it.

    Each layer of the kind that detectron2's ``get_norm("GN")`` makes becomes the config's GN. In
    ``model.backbone`` these are only the norms of detectron2's convs, since another library's
    network comes with its own groups. A second call changes nothing, and neither does a call with
    ``MODEL.GN.REGROUP False``.

    Args:
        model: Changed in place. It keeps its parameters and their names.
        cfg: A config with the plugin's keys.
    """
    if not cfg.MODEL.GN.REGROUP:
        return
    for path, layer in list(model.named_modules(remove_duplicate=False)):
        if guard := getattr(layer, "key_guard", None):
            guard.has_foreign_heads = False
        if type(layer) is not nn.GroupNorm or layer.num_groups != 32 or not layer.affine:
            continue
        parent_path, _, name = path.rpartition(".")
        parent = model.get_submodule(parent_path)
        is_of_conv = isinstance(parent, Conv2d | DeformConv | ModulatedDeformConv)
        if is_of_conv or not path.startswith("backbone."):
            ours = norm_in(path, configured_group_norm(cfg), layer.num_channels)
            ours.weight = layer.weight
            ours.bias = layer.bias
            replace_child(parent, name, ours)
    if cfg.MODEL.WEIGHT_STANDARDIZATION:
        adopt_convs(model, standardize=True)
        for conv in model.modules():
            if isinstance(conv, NormedConv2d) and conv.norm is not None:
                conv.filters = standardized
