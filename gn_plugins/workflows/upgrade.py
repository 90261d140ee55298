"""The one migration that needs a run's data. ``engine.checkpoint.upgrade`` has all the others."""

import logging
from contextlib import suppress

from ..data.dataset import joined
from ..data.synthetic.stream import SHAPESET
from ..data.training_files import TrainingFiles
from ..errors import InputError
from .inputs import (
    accepted,
    choose_held_out,
    open_run_data,
    read_training_sets,
    trainable,
    validation_names,
)
from .predictor import TrainedModel
from .request import Request
from .resolve import Settings

logger = logging.getLogger(__name__)


def upgrade_files(
    files: TrainingFiles, settings: Settings, classes: list[str]
) -> TrainingFiles | None:
    """Returns a run's files as today's format lists them, or None if the data has changed.

    Before format 3 a checkpoint had only their fingerprint, and each set was split by itself.
    """
    if files.fingerprint is None:
        return files
    settings = settings.changed({"DATASETS.TEST": ()})
    cfg = settings.cfg
    held_out: dict[int, str] = {}
    for dataset in accepted(cfg, read_training_sets(settings, classes)):
        held_out |= choose_held_out(cfg, dataset, None)
    _, data = open_run_data(
        Request(None), settings, read_training_sets(settings, classes), held_out
    )
    train = trainable(cfg, joined(data.training))
    return data.files(train) if train.fingerprint() == files.fingerprint else None


def files_seen_by(trained: TrainedModel) -> TrainingFiles:
    """Returns the files of the run that trained a model, as far as they can still be known."""
    files = trained.weights.files or TrainingFiles()
    if files.fingerprint is None:
        return files
    saved = trained.weights.config or {}
    if SHAPESET in saved["DATASETS.TRAIN"]:
        return files
    keys = (
        "DATASETS.TRAIN",
        "DATASETS.ROOT",
        "DATASETS.HOLD_OUT",
        "DATALOADER.FILTER_EMPTY_ANNOTATIONS",
    )
    settings = trained.settings.changed({key: saved[key] for key in keys if key in saved})
    with suppress(InputError):
        if found := upgrade_files(files, settings, trained.weights.class_names):
            return found
    tested = validation_names(trained.settings.cfg)
    if settings["DATASETS.HOLD_OUT"] and set(settings["DATASETS.TRAIN"]) & set(tested):
        raise InputError(
            "The training data has changed, and this run is too old to know which files it held "
            "out. Give other data with --val."
        )
    logger.info(
        "The run's training data has moved or changed, so files that it has seen are not counted."
    )
    return files
