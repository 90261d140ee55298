"""Writes the record that provenance.py reads."""

import json
from typing import Any

from detectron2.config import CfgNode
from torch import nn

from ..config import get_value
from ..modeling.builders import parts_of
from ..modeling.norm_settings import backbone_norm
from ..modeling.norm_table import GROUP_NORMS, WIDE_GN
from .contents import ADOPTED_KEYS, norm_kind
from .filters import weight_norms
from .provenance import FORMAT_VERSION, group_norms
from .rename import canonical_tensors


def describe(cfg: CfgNode, model: nn.Module, recorded: tuple[str, ...]) -> dict[str, Any]:
    """Returns what a checkpoint saves under ``"gn_plugins"``.

    Args:
        cfg: The model's config.
        model: The model.
        recorded: The task's keys that change a trained model's results.
    """
    # Not the state dict, which a backbone calls this for.
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    norm = norm_kind(canonical_tensors(tensors))
    if backbone_norm(cfg) in (*GROUP_NORMS, "BR", "WN"):  # The tensors cannot tell these apart.
        norm = backbone_norm(cfg)
    wide = {part.norm_key: part.norm for part in parts_of(cfg) if part.norm == WIDE_GN}
    record = {
        "version": FORMAT_VERSION,
        "norm": norm,
        "group_norms": group_norms(model),
        "weight_norms": weight_norms(model),
        "weight_standardization": cfg.MODEL.WEIGHT_STANDARDIZATION,
        "settings": {key: get_value(cfg, key) for key in ADOPTED_KEYS + recorded} | wide,
        "class_names": cfg.MODEL.CLASS_NAMES,
        "category_ids": cfg.MODEL.CATEGORY_IDS,
        "licence": cfg.MODEL.LICENCE,
    }
    return json.loads(json.dumps(record))  # A copy that is certain to be plain data.
