"""Proposes the config values that weights need."""

import logging
import math
from collections.abc import Sequence
from functools import partial

from detectron2.config import CfgNode

from ..config import Proposal, Rule, Values, get_value
from ..errors import InputError
from ..modeling.backbones.resnet import BLOCKS_PER_STAGE
from ..modeling.backbones.traits import traits_of
from ..modeling.builders import parts_of
from ..modeling.norm_table import BATCH_NORMS, WIDE_GN
from .contents import (
    ADOPTED_KEYS,
    DETECTRON_MEAN,
    IMAGENET_MEAN,
    MEAN,
    RESNET,
    STRIDE_IN_1X1,
    Weights,
    backbone_kind,
)
from .provenance import IMAGE_KEYS, STANDARDIZATION, VIDEO_KEYS
from .rename import any_match

logger = logging.getLogger(__name__)

SHAPE_KEYS = tuple(
    f"MODEL.RESNETS.{name}"
    for name in ("DEPTH", "STEM_OUT_CHANNELS", "RES2_OUT_CHANNELS", "NUM_GROUPS", "WIDTH_PER_GROUP")
)
_CONVERTIBLE = (
    "build_gn_resnet_backbone",
    "build_gn_resnet_fpn_backbone",
    "build_gn_retinanet_resnet_fpn_backbone",
    "build_i3d_backbone",
)
_STATISTICS_OF = {
    "MODEL.FPN.NORM": r"fpn_output.*running_var",
    "MODEL.ROI_BOX_HEAD.NORM": r"box_head.*running_var",
    "MODEL.ROI_MASK_HEAD.NORM": r"mask_head.*running_var",
}
# They are off to keep a model of an earlier release as it was.
_LATER_SWITCHES = ("MODEL.GN.REGROUP", "MODEL.TIMM.FREEZE_BN")
_ANCHOR_KEYS = ("MODEL.ANCHOR_GENERATOR.SIZES", "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS")
_CAFFE_SETTINGS = {
    "INPUT.FORMAT": "BGR",
    MEAN: "103.53,116.28,123.675",
    "MODEL.PIXEL_STD": "1,1,1",
    STRIDE_IN_1X1: "True",
}


def propose_for_training(cfg: CfgNode, weights: Weights) -> list[Proposal]:
    """Returns what ``weights`` need of a config that trains from them."""
    backbone = _differences(cfg, weights, traits_of(cfg).shape_keys)
    if backbone:
        listed = ", ".join(f"{key} {value}" for key, value in backbone.items())
        raise InputError(
            f"{weights.source} was trained with {listed}. Set that, or use other weights."
        )
    required = _differences(cfg, weights, _input_keys(weights))
    if _has_other_caffe_mean(cfg, required):
        del required[MEAN]
    return _proposals(cfg, weights, required, _trained_anchors(cfg, weights))


def _proposals(
    cfg: CfgNode, weights: Weights, required: Values, suggested: Values
) -> list[Proposal]:
    """Returns these values, together with what the weights need for any use."""
    config = weights.config or {}
    as_trained = {key: False for key in _LATER_SWITCHES if not config.get(key, True)}
    taken = partial(Proposal, subject=weights.source, note=f"Settings taken from {weights.source}")
    return [
        *_unknown_settings(cfg, weights),
        taken(Rule.ADAPTED, wide_norms(cfg, weights.settings)),
        taken(Rule.REQUIRED, required),
        taken(Rule.SUGGESTED, as_trained),
        taken(Rule.SUGGESTED, suggested),
    ]


def _trained_anchors(cfg: CfgNode, weights: Weights) -> Values:
    """Returns the weights' anchors if there are as many as the config's, so that their RPN fits."""
    anchors = _differences(cfg, weights, _ANCHOR_KEYS)
    for key, levels in anchors.items():
        if [*map(len, levels)] != [*map(len, get_value(cfg, key))]:
            return {}
    return anchors


def propose_for_inference(
    cfg: CfgNode, weights: Weights, recorded: Sequence[str]
) -> list[Proposal]:
    """Returns what ``weights`` need of a config that runs them as they are.

    Args:
        cfg: The config so far.
        weights: A whole model.
        recorded: The task's keys that change a trained model's results.
    """
    proposals = []
    for key, advice in weights.unstated.items():
        note = f"{weights.source} does not record {key}. Set it"
        proposals.append(Proposal(Rule.UNKNOWN, {key: f"is {advice}."}, note=note))
    required = _differences(cfg, weights, [*_input_keys(weights), *recorded])
    # The user may choose to test on other clips or sizes than those of the training.
    optional = [key for key in required if key in VIDEO_KEYS + IMAGE_KEYS]
    if _has_other_caffe_mean(cfg, required):
        optional.append(MEAN)  # Either will do, but only its own reproduces a run's scores.
    suggested = {key: required.pop(key) for key in optional}
    return proposals + _proposals(cfg, weights, required, suggested)


def propose_conversion(cfg: CfgNode, weights: Weights) -> list[Proposal]:
    """Returns the depth, the widths and the norm for BN weights that will be converted."""
    if not needs_conversion(cfg, weights):
        return []
    note = f"Settings for converting {weights.source}"
    subject = (
        f"The quick conversion of {weights.source} (for GN's usual groups, first run gn-plugins "
        "convert with --out FILE.pth)"
    )
    return [
        Proposal(Rule.ADAPTED, norms_for_whole_model(cfg, weights), note=note),
        Proposal(Rule.DERIVED, resnet_settings(weights), weights.source, note),
        Proposal(Rule.DERIVED, {"MODEL.RESNETS.NORM": WIDE_GN}, subject, note),
    ]


def norms_for_whole_model(cfg: CfgNode, weights: Weights) -> Values:
    """Returns WideGN for the config's GN, if a trained detector of its shape has BN in its place.

    Only wide groups follow BN closely enough for the heads to keep what they have learned.
    """
    parts = [part for part in parts_of(cfg) if "SEM_SEG" not in part.norm_key]
    has_heads = any_match(r"^(roi_heads|head)\.", weights.tensors)
    has_same_norms = all(
        bool(part.norm) == any_match(_STATISTICS_OF[part.norm_key], weights.tensors)
        for part in parts
        if part.norm_key in _STATISTICS_OF
    )
    if not (has_heads and has_same_norms and needs_conversion(cfg, weights)):
        return {}
    shape = resnet_settings(weights)
    if (top := weights.tensors.get("backbone.fpn_lateral5.weight")) is not None:
        shape["MODEL.FPN.OUT_CHANNELS"] = len(top)
    if any(get_value(cfg, key) != value for key, value in shape.items()):
        return {}
    return {part.norm_key: WIDE_GN for part in parts if part.norm in ("GN", WIDE_GN)}


def is_2d_resnet(weights: Weights) -> bool:
    is_resnet = backbone_kind(weights.tensors) == RESNET
    return is_resnet and weights.tensors["stem.conv1.weight"].dim() == 4


def needs_conversion(cfg: CfgNode, weights: Weights) -> bool:
    """Whether these are a BN ResNet's weights, which can be converted for the config's GN."""
    model = cfg.MODEL
    return (
        weights.norm in ("BN", "BR")
        and is_2d_resnet(weights)
        and model.RESNETS.NORM in ("GN", WIDE_GN)
        and model.BACKBONE.NAME in _CONVERTIBLE
        and not model.PYTHON_CONFIG
        and not weights.standardized
        and not model.WEIGHT_STANDARDIZATION
        and not model.GN.CHANNELS_PER_GROUP
        and not any(model.RESNETS.DEFORM_ON_PER_STAGE)
    )


def wide_norms(cfg: CfgNode, saved: Values) -> Values:
    """Returns WideGN for each part that has it in ``saved``, and has GN or BN in ``cfg``."""
    return {
        part.norm_key: WIDE_GN
        for part in parts_of(cfg)
        if saved.get(part.norm_key) == WIDE_GN and part.norm in ("GN", *BATCH_NORMS)
    }


def resnet_settings(weights: Weights) -> Values:
    """Returns the depth, widths and ResNeXt groups of the ResNet that the tensors fill."""
    tensors = weights.tensors
    blocks = tuple(
        len({name.split(".")[1] for name in tensors if name.startswith(f"res{stage}.")})
        for stage in range(2, 6)
    )
    depths = [
        depth
        for depth, own_blocks in BLOCKS_PER_STAGE.items()
        if own_blocks == blocks and (depth >= 50) == weights.has_bottlenecks
    ]
    if not depths or "res2.0.conv2.weight" not in tensors:
        raise InputError(
            f"{weights.source} is not a complete ResNet of a known depth: its stages have "
            f"{blocks} blocks. Use one of depth {', '.join(map(str, BLOCKS_PER_STAGE))}."
        )
    width, group_width = tensors["res2.0.conv2.weight"].shape[:2]
    settings = {"DEPTH": depths[0], "STEM_OUT_CHANNELS": len(tensors["stem.conv1.weight"])}
    if weights.has_bottlenecks:
        settings["RES2_OUT_CHANNELS"] = len(tensors["res2.0.conv3.weight"])
        settings["NUM_GROUPS"] = width // group_width
        settings["WIDTH_PER_GROUP"] = group_width
    else:
        settings["RES2_OUT_CHANNELS"] = width
        settings["NUM_GROUPS"] = 1
    return {f"MODEL.RESNETS.{name}": value for name, value in settings.items()}


def _input_keys(weights: Weights) -> list[str]:
    return [key for key in ADOPTED_KEYS if key != STRIDE_IN_1X1 or weights.has_bottlenecks]


def _unknown_settings(cfg: CfgNode, weights: Weights) -> list[Proposal]:
    """Returns the keys that the file leaves open, and that have no convention to fall back on."""
    proposals = []
    unknown = [key for key in _input_keys(weights) if key not in weights.settings]
    if weights.needs_explicit_settings:
        note = (
            f"{weights.source} does not say how its input was prepared. Set the values that it "
            "was trained with. For ResNets from Caffe, as in detectron2's configs, they are"
        )
        examples = {key: _CAFFE_SETTINGS[key] for key in unknown}
        proposals.append(Proposal(Rule.UNKNOWN, examples, note=note))
    elif unknown:
        assumed = ", ".join(f"{key} {get_value(cfg, key)}" for key in unknown)
        logger.info(f"{weights.source} does not record its settings; assuming {assumed}.")
    # Published GN ResNets with and without it have the same names, and a wrong choice is no error.
    if weights.standardized is None and weights.may_be_standardized:
        note = (
            f"{weights.source} does not say whether it was trained with weight standardization, "
            f"as files named gn_ws are. If it was, add {STANDARDIZATION} True. If not, add"
        )
        proposals.append(Proposal(Rule.UNKNOWN, {STANDARDIZATION: False}, note=note))
    return proposals


def _differences(cfg: CfgNode, weights: Weights, keys: Sequence[str]) -> Values:
    """Returns the weights' values for those of ``keys`` that have another one in ``cfg``."""
    recorded = {key: weights.settings[key] for key in keys if key in weights.settings}
    return {key: value for key, value in recorded.items() if not _same(value, get_value(cfg, key))}


def _same(first: object, second: object) -> bool:
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    if isinstance(first, int | float) and isinstance(second, int | float):
        return math.isclose(first, second, rel_tol=1e-4)
    return first == second


def _has_other_caffe_mean(cfg: CfgNode, differences: Values) -> bool:
    """detectron2's own configs use its BGR mean with weights that were trained on Detectron's."""
    means = (differences.get(MEAN), get_value(cfg, MEAN))
    return all(_same(mean, DETECTRON_MEAN) or _same(mean, IMAGENET_MEAN[::-1]) for mean in means)
