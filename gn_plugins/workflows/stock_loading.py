"""Checks the weights that detectron2's own checkpointer loads into one of our backbones."""

import logging
from itertools import chain

import torch
from detectron2.config import CfgNode
from torch import nn

from ..config import differing
from ..config.group_norm import imagenet_bn_depth
from ..engine.checkpoint import read_weights
from ..errors import InputError
from ..files import Json
from ..modeling.norm_settings import backbone_norm, backbone_norm_key
from ..modeling.norm_table import GROUP_NORMS
from ..weights.contents import ADOPTED_KEYS, STRIDE_IN_1X1, Weights
from ..weights.filters import require_same_standardization
from ..weights.load import load_weights
from ..weights.provenance import from_record, group_norms
from ..weights.rename import Tensors, any_match, canonical_tensors

logger = logging.getLogger(__name__)

# A PathHandler is given no config. So an empty tensor under this prefix tells the model the name.
_SOURCE = "gn_plugins_source "
_CONVERTED_BY = "gn_plugins.Trainer converts them in resume_or_load"


def as_stock_checkpoint(name: str) -> Json:
    """Returns the tensors of any weights under the names that detectron2 matches to a model's."""
    tensors = read_weights(name).tensors | {f"backbone.{_SOURCE}{name}": torch.empty(0)}
    return {"model": tensors, "matching_heuristics": True}


def check_weights(
    cfg: CfgNode, backbone: nn.Module, state: Tensors, prefix: str, record: Json | None
) -> None:
    """Raises ``InputError`` if the tensors would load, but compute something else.

    Args:
        cfg: The config that the backbone was built from.
        backbone: It is about to load ``state``.
        state: Its part of the state dict, which is completed in place for ``hf://`` weights.
        prefix: How the backbone's keys start.
        record: What the model that saved ``state`` has noted in it, if it was one of ours.
    """
    model = nn.ModuleDict({"backbone": backbone})
    marks = [key for key in state if key.startswith(prefix + _SOURCE)]
    if marks:
        weights = read_weights(marks[0].removeprefix(prefix + _SOURCE))
        _require_same_settings(cfg, weights)
        load_weights(model, weights, cfg, evaluating=False)  # It also inflates kernels for video.
        state.clear()
        state.update(backbone.state_dict(prefix=prefix))
    elif record:
        _require_same_settings(cfg, from_record("The checkpoint", canonical_tensors(state), record))
    elif backbone_norm(cfg) in GROUP_NORMS:
        _check_unrecorded(cfg, model, state)


def _check_unrecorded(cfg: CfgNode, model: nn.Module, state: Tensors) -> None:
    """Caffe's BN and any GN have the same tensors, so a published file is known by its name."""
    name = cfg.MODEL.WEIGHTS
    has_statistics = any_match("running_", state) and not any_match("running_", model.state_dict())
    if has_statistics or imagenet_bn_depth(name) or "ImageNetPretrained/FAIR/X" in name:
        raise InputError(
            f"{name or 'The state dict'} holds BN weights, but the model has GN. {_CONVERTED_BY}. "
            "gn_plugins.use_group_norm(cfg) swaps detectron2's ResNet-50 or -101 for the paper's."
        )
    groups = {layer["groups"] for layer in group_norms(model).values()}
    if "://" in name and (groups - {32} or cfg.MODEL.WEIGHT_STANDARDIZATION):
        raise InputError(
            f"{name} was trained in 32 groups and without weight standardization. Set MODEL.GN and "
            'MODEL.WEIGHT_STANDARDIZATION to that, or train from scratch with MODEL.WEIGHTS "".'
        )


def _require_same_settings(cfg: CfgNode, weights: Weights) -> None:
    different = differing(cfg, weights.settings)
    keys = [key for key in ADOPTED_KEYS if key != STRIDE_IN_1X1 or weights.has_bottlenecks]
    needed = {key: different[key] for key in keys if key in different}

    advice = ""
    if weights.norm == "BN" and backbone_norm(cfg) in GROUP_NORMS:
        needed[backbone_norm_key(cfg)] = "FrozenBN"
        advice = f"These are BN weights. To keep GN, use GN weights, or {_CONVERTED_BY}. "
    if needed:
        options = [*chain(*needed.items())]
        raise InputError(
            f"{weights.source} was trained with other settings than the config's. {advice}"
            f"To use these weights, add this before the model is built: "
            f"cfg.merge_from_list({options})"
        )
    require_same_standardization(weights, cfg)

    unknown = [key for key in keys if key not in weights.settings]
    if weights.standardized is None and weights.may_be_standardized:
        unknown.append("MODEL.WEIGHT_STANDARDIZATION")
    if unknown:
        logger.warning(f"{weights.source} does not record {', '.join(unknown)}. Check yours.")
    # Fine-tuning may change these, and nothing here tells it from evaluation.
    others = [f"{key} {value}" for key, value in different.items() if key not in ADOPTED_KEYS]
    if others and weights.num_classes is not None:
        logger.warning(f"To predict as it was trained, {weights.source} needs {', '.join(others)}.")
