"""Builds a run's model, on the CPU."""

from detectron2.config import CfgNode
from detectron2.modeling import build_model
from torch import nn

from ..errors import InputError


def build_on_cpu(cfg: CfgNode) -> nn.Module:
    cfg = cfg.clone()
    cfg.MODEL.DEVICE = "cpu"
    try:
        return build_model(cfg)
    except InputError:
        raise
    except (AssertionError, KeyError, ValueError) as error:
        # detectron2 checks its settings with assertions and lookups.
        raise InputError(f"detectron2 cannot build this config's model: {error!r}") from error


def require_nothing_frozen(cfg: CfgNode) -> None:
    """For a run without weights: what is frozen would stay random."""
    remedy = "Give --weights, or train from scratch with"
    if cfg.MODEL.RESNETS.NORM == "FrozenBN":
        raise InputError(
            "MODEL.WEIGHTS is empty, so MODEL.RESNETS.NORM FrozenBN would normalise nothing. "
            f"{remedy}: MODEL.RESNETS.NORM GN MODEL.BACKBONE.FREEZE_AT 0"
        )
    if cfg.MODEL.BACKBONE.FREEZE_AT:
        raise InputError(
            f"MODEL.WEIGHTS is empty, so MODEL.BACKBONE.FREEZE_AT {cfg.MODEL.BACKBONE.FREEZE_AT} would "
            f"freeze random weights. {remedy}: MODEL.BACKBONE.FREEZE_AT 0"
        )
