"""Changes a detectron2 config to the GN paper's."""

import re
from copy import deepcopy

from detectron2.config import CfgNode

from ..errors import InputError
from ..modeling.builders import parts_of
from ..modeling.norm_table import BATCH_NORMS
from .keys import Values, changed
from .node import GNCfgNode, apply

_IMAGENET_BN = re.compile(r"ImageNetPretrained/(?:MSRA|torchvision)/R-(50|101)(?:\.pkl)?$")
# Detectron trained its GN ResNets so.
_FOR_GN_WEIGHTS = {
    "MODEL.RESNETS.STRIDE_IN_1X1": False,
    "INPUT.FORMAT": "BGR",
    "MODEL.PIXEL_MEAN": [102.9801, 115.9465, 122.7717],
    "MODEL.PIXEL_STD": [1.0, 1.0, 1.0],
}
_4CONV1FC = {"MODEL.ROI_BOX_HEAD.NUM_CONV": 4, "MODEL.ROI_BOX_HEAD.NUM_FC": 1}


def use_group_norm(cfg: CfgNode, heads: bool = True) -> None:
    """Changes a config to the paper's: GN in the body, the FPN and the heads.

    The box head becomes four convs and one fully connected layer. One of detectron2's ImageNet
    ResNets in ``MODEL.WEIGHTS`` becomes the paper's GN ResNet of that depth, with its
    preprocessing. ``gn_plugins.Trainer`` converts any other BN weights.

    Args:
        cfg: A config that has been through ``add_gn_config``, with its file and its weights
            already set. It is changed in place.
        heads: With False, only the norms that the model has are swapped, so that a trained
            detector keeps its FPN and its heads.
    """
    if "GN" not in cfg.MODEL or cfg.is_frozen():
        raise InputError("Call use_group_norm after add_gn_config, and before cfg.freeze().")
    with GNCfgNode.with_our_builders(cfg):
        apply(cfg, group_norm_values(cfg, heads))


def group_norm_values(cfg: CfgNode, heads: bool = True) -> Values:
    """Returns the values that ``use_group_norm`` sets."""
    values: Values = {}
    if heads and cfg.MODEL.ROI_BOX_HEAD.NAME:
        values |= _4CONV1FC
    for part in parts_of(changed(cfg, values)):
        if part.norm in BATCH_NORMS or (heads and not part.norm):
            values[part.norm_key] = "GN"
    depth = imagenet_bn_depth(cfg.MODEL.WEIGHTS)
    if depth and "MODEL.RESNETS.NORM" in values:
        values["MODEL.WEIGHTS"] = f"catalog://ImageNetPretrained/FAIR/R-{depth}-GN"
        values |= deepcopy(_FOR_GN_WEIGHTS)
    return values


def imagenet_bn_depth(weights: str) -> str | None:
    """Returns the depth of one of detectron2's ImageNet BN ResNets, and None for other weights."""
    match = _IMAGENET_BN.search(weights)
    return match and match[1]
