"""Fits a config and data that is held as arrays, a table or Shapeset, to each other."""

import logging
import math
from dataclasses import replace

import numpy as np
from detectron2.config import CfgNode

from ...config import Changes, Settings
from ...data.dataset import Dataset
from ...data.records import Record
from ...errors import InputError

logger = logging.getLogger(__name__)

_LEAST_PICTURE_SIDE = 8
_NO_AUGMENTATION = {
    "INPUT.RANDOM_FLIP": "none",
    "INPUT.COLOR_JITTER": 0.0,
    "INPUT.PCA_LIGHTING": 0.0,
}


def as_pictures(dataset: Dataset) -> Dataset:
    """A table whose rows are square grey pictures, as labelled images. Any other stays as it is."""
    values = dataset.values()
    side = math.isqrt(values.shape[1])
    if side < _LEAST_PICTURE_SIDE or side**2 != values.shape[1] or not _are_pixels(values):
        return dataset
    pictures = values.astype(np.uint8).reshape(-1, side, side)
    records: list[Record] = [
        {**r, "values": picture} for r, picture in zip(dataset.records, pictures, strict=True)
    ]
    return replace(dataset, kind="image", records=records)


def without_augmentation(settings: Settings, dataset: Dataset) -> Changes:
    return _required(
        settings, _NO_AUGMENTATION, f"{dataset.source} is used as it is, without augmentation"
    )


def follow_vectors(settings: Settings, dataset: Dataset) -> Changes:
    """An MLP's input, and its scaling."""
    size = (
        dataset.records[0]["values"].size
        if dataset.in_memory
        else 3 * settings["INPUT.CROP_SIZE"] ** 2
    )
    changes = _required(
        settings, {"MODEL.MLP.INPUT_SIZE": size}, f"{dataset.source} gives {size} values a sample"
    )
    changes["MODEL.MLP.INPUT_NAMES"] = list(dataset.columns)
    scaled = settings.given("MODEL.PIXEL_MEAN") or settings.given("MODEL.PIXEL_STD")
    if dataset.in_memory and not scaled and not _are_pixels(values := dataset.values()):
        mean, std = float(values.mean(dtype=float)), float(values.std(dtype=float)) or 1.0
        changes |= {"MODEL.PIXEL_MEAN": [mean] * 3, "MODEL.PIXEL_STD": [std] * 3}
        logger.info(f"{dataset.source}: scaling by its mean {mean:.4g} and std {std:.4g}.")
    return changes


def require_same_vectors(cfg: CfgNode, dataset: Dataset) -> None:
    if not dataset.in_memory:
        return
    size, expected = dataset.records[0]["values"].size, cfg.MODEL.MLP.INPUT_SIZE
    if size != expected:
        raise InputError(
            f"{dataset.source} has {size} values a sample, but the model takes {expected}."
        )
    for found, known in zip(dataset.columns, cfg.MODEL.MLP.INPUT_NAMES, strict=False):
        if found.casefold() != str(known).casefold():
            raise InputError(
                f"{dataset.source} has the column {found!r} where the training table has {known!r}. "
                "Give both the same columns in the same order."
            )


def _are_pixels(values: np.ndarray) -> bool:
    """Whole numbers that reach into the upper half of 0 to 255."""
    return bool(
        values.min() >= 0 and 127 < values.max() <= 255 and (values == values.round()).all()
    )


def _required(settings: Settings, changes: Changes, reason: str) -> Changes:
    for key, value in changes.items():
        if settings.typed(key) and settings[key] != value:
            raise InputError(f"{key} is {settings[key]}, but {reason}. Leave it out.")
    return dict(changes)
