"""Fits a config to its data and its weights, and builds its model on the CPU."""

from collections.abc import Callable, Sequence
from functools import partial

from detectron2.config import CfgNode
from detectron2.layers import FrozenBatchNorm2d
from detectron2.modeling import build_model
from torch import nn

from ..config import Proposal, Rule, Values, changed
from ..config.lazy import build_lazy_model
from ..data.dataset import Dataset
from ..data.loaders import seeded_everywhere
from ..errors import InputError
from ..layers import FrozenBatchNorm
from ..modeling import GNGeneralizedRCNN
from ..modeling.builders import our_builders, parts_of
from ..modeling.norm_settings import backbone_norm, backbone_norm_key, unused_norm_values
from ..modeling.regroup import regroup
from ..tasks import task_of
from ..tasks.deep_images import refuse_other_scale
from .resolve import Settings


def adopt_data(
    settings: Settings,
    classes: Sequence[str],
    labelled: Dataset | None,
    training: Dataset | None,
    tested: Sequence[Dataset],
) -> Settings:
    """Returns the settings with what the data calls for.

    Args:
        settings: The settings so far.
        classes: The model's classes.
        labelled: The dataset that the classes were read from, if there is one.
        training: The training data, or None for a model that is only run.
        tested: The data that the model will be run on.
    """
    config = task_of(settings.cfg).config
    counts = config.class_counts(settings.cfg, classes, labelled)
    settings = settings.changed({"MODEL.CLASS_NAMES": list(classes)})
    settings = settings.adopt(Proposal(Rule.DERIVED, counts, f"a model of {len(classes)} classes"))
    if training is not None:
        settings = settings.changed({"MODEL.CATEGORY_IDS": list(training.category_ids)})
    return settings.adopt(*config.propose(settings.cfg, training, tested))


def require_same_scale(settings: Settings, tested: Sequence[Dataset], saved: Values | None) -> None:
    """Refuses deep images on another scale, but not those that the run ``saved`` has scored."""
    for dataset in tested:
        if dataset.source not in (saved or {}).get("DATASETS.TEST", ()):
            settings.adopt(*refuse_other_scale(settings.cfg, dataset.records, dataset.source))


def adopt_weights(settings: Settings, proposals: Sequence[Proposal]) -> Settings:
    """Adopts the proposals of weights or of a checkpoint, which may change a part's norm."""
    adopted = settings.adopt(*proposals)
    if list(parts_of(adopted.cfg)) == list(parts_of(settings.cfg)):
        return adopted
    return adopted.changed(following_norms(adopted.cfg))


def following_norms(cfg: CfgNode) -> Values:
    """Returns the builders for a config's changed norms, and defaults for keys that none reads."""
    return our_builders(cfg) | unused_norm_values(cfg)


def build_on_cpu(
    settings: Settings, seed: int = 0, build: Callable[[CfgNode], nn.Module] = build_model
) -> nn.Module:
    """Builds the config's model with random weights, and leaves the caller's generators alone."""
    cfg = changed(settings.cfg, {"MODEL.DEVICE": "cpu"})
    if settings.lazy is not None:
        build = partial(build_lazy_model, settings.lazy)
    try:
        with seeded_everywhere(seed):
            model = build(cfg)
        if settings.lazy is None:
            regroup(model, cfg)  # A meta-architecture of the user's has not done so.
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
    """Refuses a model without weights if it has frozen layers, which would stay random."""
    cfg = settings.cfg
    remedy = "Give --weights, or train from scratch with"
    frozen_types = (FrozenBatchNorm, FrozenBatchNorm2d)
    has_frozen_bn = any(isinstance(layer, frozen_types) for layer in model.modules())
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
    freeze_at = cfg.MODEL.BACKBONE.FREEZE_AT
    if freeze_at and not all(parameter.requires_grad for parameter in model.parameters()):
        raise InputError(
            f"MODEL.WEIGHTS is empty, so MODEL.BACKBONE.FREEZE_AT {freeze_at} would freeze random "
            f"weights. {remedy}: MODEL.BACKBONE.FREEZE_AT 0"
        )
