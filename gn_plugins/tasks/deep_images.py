"""Takes INPUT.VALUE_RANGE from the training images, and compares other images with it."""

import logging
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from detectron2.config import CfgNode

from ..config import Proposal, Rule
from ..data.dataset import Dataset
from ..data.image import read_deep_values
from ..data.media import suffix_of
from ..data.value_range import FULL_RANGE, fitting_range, range_of
from ..errors import UnreadableFile

logger = logging.getLogger(__name__)

_KEY = "INPUT.VALUE_RANGE"
_SAMPLES = 200
_NEVER_DEEP = (".jpg", ".jpeg", ".webp")


def propose_value_range(
    cfg: CfgNode, training: Dataset | None, tested: Sequence[Dataset]
) -> Proposal:
    """Proposes the training images' range if none is set, and warns of ``tested`` on another."""
    value_range = cfg.INPUT.VALUE_RANGE
    if not value_range and training is not None and (span := _span(training)):
        value_range = list(fitting_range(*span))
        low, high = value_range
        if (low, high) != FULL_RANGE:
            logger.info(
                f"In images of more than 8 bits, {low:g} is black and {high:g} is white ({_KEY})."
            )
    if value_range:
        for dataset in tested:
            _warn_of_other_values(value_range, dataset)
    return Proposal(Rule.DERIVED, {_KEY: value_range})


def _warn_of_other_values(value_range: Sequence[float], dataset: Dataset) -> None:
    low, high, floating = _span(dataset) or (0, 0, False)
    if floating and tuple(value_range) == FULL_RANGE:
        value_range = (0, 1)
    black, white = value_range
    shared = min(high, white) - max(low, black)
    if low < high and shared < max((high - low) / 2, (white - black) / 16):
        logger.warning(
            f"{dataset.source}: its values span {low:g} to {high:g}, but the model was trained on "
            f"{black:g} to {white:g}. If they are on another scale, "
            f"add: {_KEY} {low:.9g},{high:.9g}"
        )


def _span(dataset: Dataset) -> tuple[float, float, bool] | None:
    """Returns the lowest and highest value of its deep images, and whether all are floats."""
    if dataset.in_memory:
        return None
    files = [record["file_name"] for record in dataset.records]
    paths = [path for path in files if suffix_of(path) not in _NEVER_DEEP]
    bounds: list[float] = []
    floating = True
    for index in np.linspace(0, len(paths) - 1, min(len(paths), _SAMPLES)).round().astype(int):
        with suppress(UnreadableFile):
            values = read_deep_values(paths[index])
            if values is not None:
                bounds += range_of(values)
                floating &= values.dtype.kind == "f"
    if not bounds:
        return None
    return min(bounds), max(bounds), floating
