"""Builds a run's model, on the CPU."""

from detectron2.layers import FrozenBatchNorm2d
from detectron2.modeling import build_model
from torch import nn

from ..config import Settings, changed
from ..config.lazy import build_lazy_model
from ..errors import InputError
from ..layers import FrozenBatchNorm
from ..modeling import GNGeneralizedRCNN
from ..modeling.norm_settings import backbone_norm, backbone_norm_key


def build_on_cpu(settings: Settings) -> nn.Module:
    # Only under someone else's trainer does a model have to watch which optimizer it gets.
    cfg = changed(settings.cfg, {"MODEL.DEVICE": "cpu", "SOLVER.OPTIMIZER": "SGD"})
    try:
        model = build_model(cfg) if settings.lazy is None else build_lazy_model(settings.lazy, cfg)
    except InputError:
        raise
    except (AssertionError, KeyError, ValueError) as error:
        # detectron2 checks its settings with assertions and lookups.
        raise InputError(f"detectron2 cannot build this config's model: {error!r}") from error
    if cfg.MODEL.GN.COMPILE and not isinstance(model, GNGeneralizedRCNN):
        raise InputError(
            f"MODEL.GN.COMPILE would be ignored by {cfg.MODEL.META_ARCHITECTURE}. Set it to False."
        )
    return model


def require_nothing_frozen(settings: Settings, model: nn.Module) -> None:
    """For a run without weights: what is frozen would stay random."""
    cfg, remedy = settings.cfg, "Give --weights, or train from scratch with"
    has_frozen_bn = any(
        isinstance(layer, FrozenBatchNorm | FrozenBatchNorm2d) for layer in model.modules()
    )
    if has_frozen_bn and backbone_norm(cfg) == "FrozenBN":
        if settings.lazy is not None:
            raise InputError(
                f"There are no weights, so FrozenBN would normalise nothing. {remedy} another norm."
            )
        key = backbone_norm_key(cfg)
        raise InputError(
            f"MODEL.WEIGHTS is empty, so {key} FrozenBN would normalise nothing. "
            f"{remedy}: {key} GN MODEL.BACKBONE.FREEZE_AT 0"
        )
    if cfg.MODEL.BACKBONE.FREEZE_AT and not all(
        parameter.requires_grad for parameter in model.parameters()
    ):
        raise InputError(
            f"MODEL.WEIGHTS is empty, so MODEL.BACKBONE.FREEZE_AT {cfg.MODEL.BACKBONE.FREEZE_AT} would "
            f"freeze random weights. {remedy}: MODEL.BACKBONE.FREEZE_AT 0"
        )
