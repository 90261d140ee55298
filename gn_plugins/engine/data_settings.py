"""The settings that follow from the data: detection limits, the flip, and the range of deep images."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np
from detectron2.config import CfgNode

from ..config import get_value, set_value
from ..config.load import COMMAND_LINE
from ..data.dataset import Dataset
from ..data.image import read_deep_values
from ..data.list_media import suffix_of
from ..data.mirror import mirrored_labels, obstacles_to_flipping
from ..data.value_range import FULL_RANGE, fitting_range, range_of
from ..errors import UnreadableFile, capped
from ..evaluation.coco_scores import COCO_LIMIT, detection_limit

logger = logging.getLogger(__name__)

DETECTIONS = "TEST.DETECTIONS_PER_IMAGE"
# For each detection.
_LEAST_IN_TESTING = {DETECTIONS: 1, "MODEL.RPN.POST_NMS_TOPK_TEST": 4, "MODEL.RPN.PRE_NMS_TOPK_TEST": 12}
_LEAST_IN_TRAINING = {"MODEL.RPN.POST_NMS_TOPK_TRAIN": 4, "MODEL.RPN.PRE_NMS_TOPK_TRAIN": 12}
_RANGE_SAMPLES = 200
_NEVER_DEEP = (".jpg", ".jpeg", ".webp")


def follow_crowding(
    cfg: CfgNode, explicit: Mapping[str, str], training: Sequence[Dataset], tested: Sequence[Dataset]
) -> None:
    """Raise the limits that crowded images would reach, but for those given on the command line."""
    trained, scored = (
        detection_limit(r for dataset in part for r in dataset.records) for part in (training, tested)
    )
    changes = _raised(cfg, explicit, _LEAST_IN_TRAINING, trained) + raise_limits(
        cfg, explicit, max(trained, scored)
    )
    if changes:
        logger.info(f"Some images have more than {COCO_LIMIT} objects, so: {', '.join(changes)}.")


def raise_limits(cfg: CfgNode, explicit: Mapping[str, str], detections: int) -> list[str]:
    if explicit.get(DETECTIONS) == COMMAND_LINE:  # Or the proposals would still hold it down.
        detections = max(detections, cfg.TEST.DETECTIONS_PER_IMAGE * (detections > COCO_LIMIT))
    return _raised(cfg, explicit, _LEAST_IN_TESTING, detections)


def _raised(
    cfg: CfgNode, explicit: Mapping[str, str], factors: Mapping[str, int], detections: int
) -> list[str]:
    changes = []
    for key, factor in factors.items() if detections > COCO_LIMIT else ():
        if get_value(cfg, key) < factor * detections and explicit.get(key) != COMMAND_LINE:
            set_value(cfg, key, factor * detections)
            changes.append(f"{key} {factor * detections}")
    return changes


def follow_sides(cfg: CfgNode, explicit: Mapping[str, str]) -> None:
    """Turn the flip off where it would give wrong labels, unless the command line asks for it."""
    classes, direction = cfg.MODEL.CLASS_NAMES, cfg.INPUT.RANDOM_FLIP
    if direction == "none":
        return
    obstacles = obstacles_to_flipping(classes, direction)
    if obstacles and explicit.get("INPUT.RANDOM_FLIP") != COMMAND_LINE:
        cfg.INPUT.RANDOM_FLIP = "none"
        logger.info(
            f"Not flipping, since these classes seem to name a side and have no sure partner: "
            f"{capped(obstacles)}. If they name none, add: INPUT.RANDOM_FLIP {direction}"
        )
    elif direction == "horizontal" and (
        pairs := [f"{classes[a]}/{classes[b]}" for a, b in enumerate(mirrored_labels(classes)) if a < b]
    ):
        logger.info(f"A flip swaps these labels: {capped(pairs)}.")


def follow_values(cfg: CfgNode, training: Dataset) -> None:
    if cfg.INPUT.VALUE_RANGE or not (ranges := list(_deep_ranges(training))):
        return
    lows, highs, floating = zip(*ranges, strict=True)
    low, high = cfg.INPUT.VALUE_RANGE = list(fitting_range(min(lows), max(highs), all(floating)))
    if (low, high) != FULL_RANGE:
        logger.info(
            f"In images of more than 8 bits, {low:g} is black and {high:g} is white (INPUT.VALUE_RANGE)."
        )


def warn_of_other_values(cfg: CfgNode, dataset: Dataset) -> None:
    if not cfg.INPUT.VALUE_RANGE or not (ranges := list(_deep_ranges(dataset))):
        return
    lows, highs, floating = zip(*ranges, strict=True)
    (black, white), low, high = cfg.INPUT.VALUE_RANGE, min(lows), max(highs)
    white = 1 if all(floating) and (black, white) == FULL_RANGE else white
    shared = min(high, white) - max(low, black)
    if low < high and shared < max((high - low) / 2, (white - black) / 16):
        logger.warning(
            f"{dataset.source}: its values span {low:g} to {high:g}, but the model was trained on "
            f"{black:g} to {white:g}. If they are on another scale, add: "
            f"INPUT.VALUE_RANGE {low:.9g},{high:.9g}"
        )


def _deep_ranges(dataset: Dataset) -> Iterator[tuple[float, float, bool]]:
    """Of images spread evenly over the dataset: the low and high value, and whether they are floats."""
    if dataset.kind == "video" or dataset.in_memory:
        return
    paths = [r["file_name"] for r in dataset.records if suffix_of(r["file_name"]) not in _NEVER_DEEP]
    for index in np.linspace(0, len(paths) - 1, min(len(paths), _RANGE_SAMPLES)).round().astype(int):
        with suppress(UnreadableFile):
            if (values := read_deep_values(paths[index])) is not None:
                yield *range_of(values), values.dtype.kind == "f"
