"""Makes a config agree with the weights that it will load."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from detectron2.config import CfgNode

from ..config import Changes, Settings, get_value
from ..errors import InputError
from ..modeling.backbones.resnet import BLOCKS_PER_STAGE
from ..modeling.backbones.traits import traits_of
from ..modeling.builders import our_builders, parts_of
from ..modeling.norm_settings import GN_DEFAULTS, RENORM_DEFAULTS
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
from .filters import require_stated_standardization
from .provenance import IMAGE_KEYS, VIDEO_KEYS

logger = logging.getLogger(__name__)

SHAPE_KEYS = tuple(
    f"MODEL.RESNETS.{name}"
    for name in ("DEPTH", "STEM_OUT_CHANNELS", "RES2_OUT_CHANNELS", "NUM_GROUPS", "WIDTH_PER_GROUP")
)
_CONVERTIBLE = (
    *(
        "build_gn_resnet_backbone",
        "build_gn_resnet_fpn_backbone",
        "build_gn_retinanet_resnet_fpn_backbone",
    ),
    "build_i3d_backbone",
)
_CAFFE_SETTINGS = dict(
    zip(ADOPTED_KEYS, ("BGR", "103.53,116.28,123.675", "1,1,1", "True"), strict=True)
)


def needed_settings(
    settings: Settings, weights: Weights, recorded: tuple[str, ...] | None
) -> Changes:
    """What the weights need changed. ``recorded`` are the task's keys in testing, and None in training."""
    cfg, explicit, evaluating = settings.cfg, settings.sources, recorded is not None
    keys = [key for key in ADOPTED_KEYS if key != STRIDE_IN_1X1 or weights.has_bottlenecks]
    unknown = [key for key in keys if key not in weights.settings and key not in explicit]
    if unknown and weights.needs_explicit_settings:
        raise InputError(
            f"{weights.source} does not say how its input was prepared. Set {', '.join(unknown)} "
            f"to the values that it was trained with. For ResNets from Caffe, as in detectron2's configs, "
            f"they are: {' '.join(f'{key} {_CAFFE_SETTINGS[key]}' for key in unknown)}"
        )
    if recorded is not None:
        for key in weights.unstated.keys() - explicit.keys():
            raise InputError(
                f"{weights.source} does not record {key}. Set it: it is {weights.unstated[key]}."
            )
        # Testing on other clips or sizes than the training's is a choice that the user may make.
        keys += [
            key for key in recorded if not (key in VIDEO_KEYS + IMAGE_KEYS and key in explicit)
        ]
    else:
        _require_same_backbone(cfg, weights)

    require_stated_standardization(weights, settings)

    changes = wide_norms(settings, weights.settings)
    for key in keys:
        current = get_value(cfg, key)
        needed = weights.settings.get(key, current)
        if _same(current, needed):
            continue
        # Either mean will do, but a run's own scores are only reproduced with its own.
        reproducing = evaluating and key not in explicit
        if key == MEAN and _is_caffe_mean(current) and _is_caffe_mean(needed) and not reproducing:
            continue
        if key in explicit:
            raise InputError(
                f"{weights.source} needs {key} {needed}, but {explicit[key]} sets {current}. "
                "Remove that setting, or use other weights."
            )
        changes[key] = type(current)(needed) if isinstance(current, list | tuple) else needed
    if changes:
        logger.info(f"Settings taken from {weights.source}: {_listed(changes)}.")
    if unknown:
        assumed = {key: get_value(cfg, key) for key in unknown}
        logger.info(f"{weights.source} does not record its settings; assuming {_listed(assumed)}.")
    return changes


def is_2d_resnet(weights: Weights) -> bool:
    return (
        backbone_kind(weights.tensors) == RESNET and weights.tensors["stem.conv1.weight"].dim() == 4
    )


def needs_conversion(settings: Settings, weights: Weights) -> bool:
    """Whether these are a BN ResNet's weights, which can be converted for the config's GN backbone."""
    model = settings["MODEL"]
    return (
        weights.norm in ("BN", "BR")
        and is_2d_resnet(weights)
        and model.RESNETS.NORM in ("GN", WIDE_GN)
        and model.BACKBONE.NAME in _CONVERTIBLE
        and settings.lazy is None
        and not (
            weights.standardized or model.WEIGHT_STANDARDIZATION or model.GN.CHANNELS_PER_GROUP
        )
        and not any(model.RESNETS.DEFORM_ON_PER_STAGE)
    )


def settings_for_conversion(settings: Settings, weights: Weights) -> Changes:
    """The depth and widths of the file, and the GN that keeps most of it, unless others are typed."""
    if not needs_conversion(settings, weights):
        return {}
    shape = {
        key: value for key, value in resnet_settings(weights).items() if settings[key] != value
    }
    for key in filter(settings.typed, shape):
        raise InputError(
            f"{weights.source} has {key} {shape[key]}. Leave out that setting, or use other weights."
        )
    changes = shape | wide_norms(settings, {"MODEL.RESNETS.NORM": WIDE_GN})
    if changes:
        logger.info(f"Settings for converting {weights.source}: {_listed(changes)}.")
    return changes


def wide_norms(settings: Settings, saved: Mapping[str, Any]) -> Changes:
    """Each part that has WideGN in ``saved`` gets it in place of GN or BN, unless another is typed."""
    changes: Changes = {
        part.norm_key: WIDE_GN
        for part in parts_of(settings.cfg)
        if saved.get(part.norm_key) == WIDE_GN
        and part.norm in ("GN", *BATCH_NORMS)
        and not settings.typed(part.norm_key)
    }
    return with_norms(settings, changes) if changes else {}


def with_norms(settings: Settings, norms: Changes) -> Changes:
    """``norms``, the builders that they need, and the defaults of keys that no norm would read any more."""
    cfg = settings.changed(norms).cfg
    left, changes = {part.norm for part in parts_of(cfg)}, norms | our_builders(cfg)
    if "GN" not in left:
        changes |= {
            f"MODEL.GN.{name}": GN_DEFAULTS[name] for name in ("NUM_GROUPS", "CHANNELS_PER_GROUP")
        }
    if left.isdisjoint(BATCH_NORMS):
        changes |= {
            f"MODEL.BN.{name}": value for name, value in {"BATCH": 0, **RENORM_DEFAULTS}.items()
        }
    return {key: value for key, value in changes.items() if settings[key] != value}


def resnet_settings(weights: Weights) -> dict[str, Any]:
    """The depth, widths and ResNeXt groups of the ResNet that the tensors fill."""
    tensors = weights.tensors
    blocks = tuple(
        len({name.split(".")[1] for name in tensors if name.startswith(f"res{stage}.")})
        for stage in range(2, 6)
    )
    depths = [
        d
        for d, b in BLOCKS_PER_STAGE.items()
        if b == blocks and (d >= 50) == weights.has_bottlenecks
    ]
    if not depths or "res2.0.conv2.weight" not in tensors:
        raise InputError(
            f"{weights.source} is not a complete ResNet of a known depth: its stages have {blocks} blocks. "
            f"Use one of depth {', '.join(map(str, BLOCKS_PER_STAGE))}."
        )
    width, group_width = tensors["res2.0.conv2.weight"].shape[:2]
    settings = {"DEPTH": depths[0], "STEM_OUT_CHANNELS": len(tensors["stem.conv1.weight"])}
    if weights.has_bottlenecks:
        settings |= {
            "RES2_OUT_CHANNELS": len(tensors["res2.0.conv3.weight"]),
            "NUM_GROUPS": width // group_width,
            "WIDTH_PER_GROUP": group_width,
        }
    else:
        settings |= {"RES2_OUT_CHANNELS": width, "NUM_GROUPS": 1}
    return {f"MODEL.RESNETS.{name}": value for name, value in settings.items()}


def _require_same_backbone(cfg: CfgNode, weights: Weights) -> None:
    recorded = {
        key: weights.settings[key] for key in traits_of(cfg).shape_keys if key in weights.settings
    }
    if different := {key: value for key, value in recorded.items() if value != get_value(cfg, key)}:
        raise InputError(
            f"{weights.source} was trained with {_listed(different)}. Set that, or use other weights."
        )


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    if isinstance(first, int | float) and isinstance(second, int | float):
        return math.isclose(first, second, rel_tol=1e-4)
    return first == second


def _is_caffe_mean(mean: Any) -> bool:
    """detectron2's own configs use its BGR mean with weights that were trained on Detectron's."""
    return _same(mean, DETECTRON_MEAN) or _same(mean, IMAGENET_MEAN[::-1])


def _listed(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} {value}" for key, value in settings.items())
