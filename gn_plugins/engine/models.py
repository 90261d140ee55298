"""Builds a run's model, on the CPU."""

from detectron2.config import CfgNode
from detectron2.modeling import build_model
from torch import nn

from ..errors import InputError
from ..modeling.norm_settings import OURS_FOR_STOCK, backbone_norm, backbone_norm_key, check_norm_settings


def build_on_cpu(cfg: CfgNode) -> nn.Module:
    cfg = cfg.clone()
    cfg.MODEL.DEVICE = "cpu"
    _prefer_our_builders(cfg)
    if cfg.MODEL.GN.COMPILE and cfg.MODEL.META_ARCHITECTURE != "GNGeneralizedRCNN":
        raise InputError(
            f"MODEL.GN.COMPILE would be ignored by {cfg.MODEL.META_ARCHITECTURE}. Set it to False."
        )
    try:
        return build_model(cfg)
    except InputError:
        raise
    except (AssertionError, KeyError, ValueError) as error:
        # detectron2 checks its settings with assertions and lookups.
        raise InputError(f"detectron2 cannot build this config's model: {error!r}") from error


def _prefer_our_builders(cfg: CfgNode) -> None:
    """A detectron2 config with GN gets the same model at our cost."""
    model = cfg.MODEL
    if all(model[part].NORM != "GN" for part in ("RESNETS", "FPN", "ROI_BOX_HEAD", "ROI_MASK_HEAD")):
        return
    check_norm_settings(cfg)  # What is refused must not depend on this.
    # detectron2's C4 head is three plain bottlenecks, whatever these two say.
    same_c4_head = model.RESNETS.DEPTH >= 50 and model.RESNETS.RES5_DILATION == 1
    for part in ["BACKBONE", "ROI_BOX_HEAD", "ROI_MASK_HEAD"] + ["ROI_HEADS"] * same_c4_head:
        model[part].NAME = OURS_FOR_STOCK.get(model[part].NAME, model[part].NAME)
    if model.META_ARCHITECTURE == "GeneralizedRCNN":
        model.META_ARCHITECTURE, model.GN.IGNORE_PADDING = "GNGeneralizedRCNN", False


def require_nothing_frozen(cfg: CfgNode) -> None:
    """For a run without weights: what is frozen would stay random."""
    remedy = "Give --weights, or train from scratch with"
    if backbone_norm(cfg) == "FrozenBN":
        key = backbone_norm_key(cfg)
        raise InputError(
            f"MODEL.WEIGHTS is empty, so {key} FrozenBN would normalise nothing. "
            f"{remedy}: {key} GN MODEL.BACKBONE.FREEZE_AT 0"
        )
    if cfg.MODEL.BACKBONE.FREEZE_AT:
        raise InputError(
            f"MODEL.WEIGHTS is empty, so MODEL.BACKBONE.FREEZE_AT {cfg.MODEL.BACKBONE.FREEZE_AT} would "
            f"freeze random weights. {remedy}: MODEL.BACKBONE.FREEZE_AT 0"
        )
