"""Whether a trained model runs in bf16: TEST.MIXED_PRECISION."""

from typing import Any

import torch
from detectron2.config import CfgNode

from ..modeling.norm_table import WIDE_GN
from ..ops.backends import has_bf16

# Our own networks, whose scores in bf16 we have compared.
_BACKBONES = ("build_gn_resnet_backbone", "build_gn_resnet_fpn_backbone", "build_i3d_backbone")
# A smaller network gains less than its casts cost.
_FEWEST_PARAMETERS = 2_000_000


def runs_in_bf16(cfg: CfgNode, model: Any) -> bool:
    """Whether bf16 is allowed, faster on the model's device, and safe for all of its parts."""
    settings = cfg.MODEL
    is_allowed = cfg.TEST.MIXED_PRECISION and not cfg.TEST.AUG.ENABLED
    if not (is_allowed and getattr(model, "takes_bf16", False)):
        return False
    if settings.BACKBONE.NAME not in _BACKBONES or any(settings.RESNETS.DEFORM_ON_PER_STAGE):
        return False
    # Its large offsets leave bf16 too few digits, unless training has made up for that.
    if settings.RESNETS.NORM == WIDE_GN and not cfg.SOLVER.AMP.ENABLED:
        return False
    size = sum(parameter.numel() for parameter in model.parameters())
    return size >= _FEWEST_PARAMETERS and has_bf16(model.device)


def inference_precision(cfg: CfgNode, model: Any) -> torch.autocast:
    """Returns the context in which to call the model."""
    return torch.autocast(model.device.type, torch.bfloat16, runs_in_bf16(cfg, model))
