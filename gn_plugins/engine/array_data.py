"""Fits a config and data that is held as arrays, a table or Shapeset, to each other."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from detectron2.config import CfgNode

from ..config import get_value, set_value
from ..config.load import COMMAND_LINE
from ..data.dataset import Dataset
from ..errors import InputError
from ..modeling.mlp import takes_vectors
from .tasks import Task

logger = logging.getLogger(__name__)

_LEAST_PICTURE_SIDE = 8
_NO_AUGMENTATION = {
    "INPUT.RANDOM_FLIP": "none",
    "INPUT.COLOR_JITTER": 0.0,
    "INPUT.PCA_LIGHTING": 0.0,
}


def fitted_to(task: Task, dataset: Dataset) -> Dataset:
    """An MLP takes images as long vectors, and a conv net takes a table of pixels as images."""
    if (dataset.kind, task.kind) == ("image", "vector"):
        return replace(dataset, kind="vector")
    return _as_pictures(dataset) if (dataset.kind, task.kind) == ("vector", "image") else dataset


def _as_pictures(dataset: Dataset) -> Dataset:
    """A table whose rows are square grey pictures, as labelled images. Any other stays as it is."""
    values = dataset.values()
    side = math.isqrt(values.shape[1])
    if side < _LEAST_PICTURE_SIDE or side**2 != values.shape[1] or not _are_pixels(values):
        return dataset
    pictures = values.astype(np.uint8).reshape(-1, side, side)
    records = [r | {"values": picture} for r, picture in zip(dataset.records, pictures, strict=True)]
    return replace(dataset, kind="image", records=records)


def adopt_input(cfg: CfgNode, dataset: Dataset, explicit: Mapping[str, str]) -> None:
    """Fill in what follows from the training data: an MLP's input, and that arrays are not augmented."""
    if dataset.in_memory:
        for key, value in _NO_AUGMENTATION.items():
            _adopt(cfg, key, value, explicit, f"{dataset.source} is used as it is, without augmentation")
    if not takes_vectors(cfg):
        return
    size = dataset.records[0]["values"].size if dataset.in_memory else 3 * cfg.INPUT.CROP_SIZE**2
    _adopt(cfg, "MODEL.MLP.INPUT_SIZE", size, explicit, f"{dataset.source} gives {size} values a sample")
    cfg.MODEL.MLP.INPUT_NAMES = list(dataset.columns)
    if dataset.in_memory and not explicit.keys() & {"MODEL.PIXEL_MEAN", "MODEL.PIXEL_STD"}:
        values = dataset.values()
        if not _are_pixels(values):
            mean, std = float(values.mean(dtype=float)), float(values.std(dtype=float)) or 1.0
            cfg.MODEL.PIXEL_MEAN, cfg.MODEL.PIXEL_STD = [mean] * 3, [std] * 3
            logger.info(f"{dataset.source}: scaling by its mean {mean:.4g} and std {std:.4g}.")


def require_same_input(cfg: CfgNode, dataset: Dataset) -> None:
    if takes_vectors(cfg) and dataset.in_memory:
        size, expected = dataset.records[0]["values"].size, cfg.MODEL.MLP.INPUT_SIZE
        if size != expected:
            raise InputError(f"{dataset.source} has {size} values a sample, but the model takes {expected}.")
        for found, known in zip(dataset.columns, cfg.MODEL.MLP.INPUT_NAMES, strict=False):
            if found.casefold() != str(known).casefold():
                raise InputError(
                    f"{dataset.source} has the column {found!r} where the training table has {known!r}. "
                    "Give both the same columns in the same order."
                )


def _are_pixels(values: np.ndarray) -> bool:
    """Whole numbers that reach into the upper half of 0 to 255."""
    return bool(values.min() >= 0 and 127 < values.max() <= 255 and (values == values.round()).all())


def _adopt(cfg: CfgNode, key: str, value: object, explicit: Mapping[str, str], reason: str) -> None:
    if explicit.get(key) == COMMAND_LINE and get_value(cfg, key) != value:
        raise InputError(f"{key} is {get_value(cfg, key)}, but {reason}. Leave it out.")
    set_value(cfg, key, value)
