"""The one place where the data and the weights change the config. All that comes after only reads it."""

import math
from collections.abc import Sequence
from typing import Any

from ..config import Changes, Settings
from ..config.schedule import at_length
from ..data.dataset import Dataset
from ..errors import InputError
from ..tasks import task_of
from ..weights.contents import Weights
from ..weights.settings import needed_settings, settings_for_conversion


def resolve(
    settings: Settings,
    classes: Sequence[str],
    *,
    training: Dataset | None = None,
    tested: Sequence[Dataset] = (),
    weights: Weights | None = None,
    settled: Changes | None = None,
    samples: float | None = None,
) -> Settings:
    """Without ``training``, the config is for running the weights as they are.

    ``settled`` outranks the data, and ``samples`` sets the length of the run.
    """
    task, settled = task_of(settings.cfg), settled or {}
    ids: Sequence[Any] = (
        training.category_ids if training else weights.category_ids if weights else []
    )
    settings = settings.changed(
        {"MODEL.CLASS_NAMES": list(classes), "MODEL.CATEGORY_IDS": list(ids), **settled}
    )
    if weights is not None and training is None:
        settings = settings.changed(
            needed_settings(settings, weights, task.recorded_keys(settings.cfg))
        )
    labelled = training or next(
        (dataset for dataset in tested if dataset.things and not (weights and weights.class_names)),
        None,
    )
    settings = settings.changed(task.class_counts(settings, classes, labelled))
    settings = settings.changed(task.follow(settings, training, tested) | settled)
    if weights is not None and training is not None:  # Their input's scaling outranks the data's.
        settings = settings.changed(settings_for_conversion(settings, weights))
        settings = settings.changed(needed_settings(settings, weights, None))
    if samples is not None:
        settings = settings.changed(_length(settings, samples))
    for dataset in tested:
        task.require_fit(settings.cfg, dataset)
    return settings


def _length(settings: Settings, samples: float) -> Changes:
    if settings.typed("SOLVER.MAX_ITER"):
        raise InputError("Give --epochs or SOLVER.MAX_ITER, not both.")
    if not 0 < samples < math.inf:
        raise InputError("--epochs must be above 0.")
    changes = at_length(settings.cfg, math.ceil(samples / settings["SOLVER.IMS_PER_BATCH"]))
    return {key: value for key, value in changes.items() if not settings.typed(key)}
