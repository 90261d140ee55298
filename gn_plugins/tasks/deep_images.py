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
from ..data.records import Record
from ..data.value_range import FULL_RANGE, fitting_range, range_of
from ..errors import UnreadableFile

logger = logging.getLogger(__name__)

_KEY = "INPUT.VALUE_RANGE"
_SAMPLES = 200
_NEVER_DEEP = (".jpg", ".jpeg", ".webp")


def propose_value_range(cfg: CfgNode, training: Dataset | None) -> Proposal:
    """Proposes the training images' range, if none is set."""
    value_range = cfg.INPUT.VALUE_RANGE
    if not value_range and training is not None and (span := _span(training.records)):
        value_range = list(fitting_range(*span))
        low, high = value_range
        if (low, high) != FULL_RANGE:
            logger.info(
                f"In images of more than 8 bits, {low:g} is black and {high:g} is white ({_KEY})."
            )
    return Proposal(Rule.DERIVED, {_KEY: value_range})


def refuse_other_scale(cfg: CfgNode, records: Sequence[Record], subject: str) -> list[Proposal]:
    """Stops at images that hardly meet the config's range, unless the command line has set it."""
    value_range = cfg.INPUT.VALUE_RANGE
    if not value_range or not (span := _span(records)):
        return []
    low, high, floating = span
    black, white = value_range
    if floating and (black, white) == FULL_RANGE:
        white = 1
    shared = min(high, white) - max(low, black)
    if low >= high or shared >= max((high - low) / 2, (white - black) / 16):
        return []
    note = (
        f"{subject}: its values span {low:g} to {high:g}, but the model takes {black:g} for black "
        f"and {white:g} for white. If they are on that same scale, add: "
        f"{_KEY} {value_range[0]:.9g},{value_range[1]:.9g}\n"
        "If they are on another, a trained model can take theirs with"
    )
    return [
        Proposal(Rule.ADAPTED, {_KEY: []}),  # Only the command line's value outlasts this.
        Proposal(Rule.UNKNOWN, {_KEY: f"{low:.9g},{high:.9g}"}, note=note),
    ]


def _span(records: Sequence[Record]) -> tuple[float, float, bool] | None:
    """Returns the lowest and highest value of the deep images, and whether all are floats."""
    paths = [
        record.get("picture") or record["file_name"]
        for record in records
        if "values" not in record and suffix_of(record["file_name"]) not in _NEVER_DEEP
    ]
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
