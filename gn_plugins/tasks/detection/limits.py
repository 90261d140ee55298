"""Raises the limits on proposals and detections that crowded images would reach."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence

from ...config import Changes, Settings
from ...data.dataset import Dataset
from ...errors import capped
from .scores import COCO_LIMIT, Detections, detection_limit

logger = logging.getLogger(__name__)

_DETECTIONS = "TEST.DETECTIONS_PER_IMAGE"
# For each detection.
_LEAST_IN_TESTING = {
    _DETECTIONS: 1,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 4,
    "MODEL.RPN.PRE_NMS_TOPK_TEST": 12,
    "MODEL.RETINANET.TOPK_CANDIDATES_TEST": 10,
}
_LEAST_IN_TRAINING = {"MODEL.RPN.POST_NMS_TOPK_TRAIN": 4, "MODEL.RPN.PRE_NMS_TOPK_TRAIN": 12}
# An image is taken again with higher limits if even its last detection scores this much.
_SURE = 0.5
_MOST_DETECTIONS = 6400


def follow_crowding(
    settings: Settings, training: Dataset | None, tested: Sequence[Dataset]
) -> Changes:
    trained = detection_limit(training.records if training else ())
    needed = max(
        trained, detection_limit(record for dataset in tested for record in dataset.records)
    )
    if needed > COCO_LIMIT and settings.typed(
        _DETECTIONS
    ):  # Or the proposals would still hold it down.
        needed = max(needed, settings[_DETECTIONS])
    changes = _raised(settings, _LEAST_IN_TRAINING, trained) | _raised(
        settings, _LEAST_IN_TESTING, needed
    )
    if changes:
        logger.info(f"Some images have more than {COCO_LIMIT} objects, so: {_listed(changes)}.")
    return changes


def beyond_the_limit(
    settings: Settings, dataset: Dataset, found: Sequence[Detections]
) -> tuple[list[int], Changes]:
    limit = settings[_DETECTIONS]
    full = [
        index
        for index, own in enumerate(found)
        if _most_at_once(own, settings["INPUT.TILE"]) >= limit
    ]
    names = capped([dataset.records[index]["name"] for index in full])
    if full and (limit >= _MOST_DETECTIONS or settings.typed(_DETECTIONS)):
        logger.warning(
            f"{_DETECTIONS} is {limit}, and these may have more objects than that: {names}"
        )
    elif full:
        changes = _raised(settings, _LEAST_IN_TESTING, 4 * max(limit, COCO_LIMIT))
        logger.info(f"Predicting {names} again with {_listed(changes)}.")
        return full, changes
    return [], {}


def _most_at_once(found: Detections, tile: int) -> int:
    """How many sure detections the image has, or about how many its fullest tile has."""
    corners = (item["bbox"][:2] for item in found if item["score"] >= _SURE)
    return max(
        Counter((x // tile, y // tile) if tile else None for x, y in corners).values(), default=0
    )


def _raised(settings: Settings, factors: Mapping[str, int], detections: int) -> Changes:
    least = {key: factor * detections for key, factor in factors.items() if detections > COCO_LIMIT}
    return {
        key: value
        for key, value in least.items()
        if settings[key] < value and not settings.typed(key)
    }


def _listed(changes: Changes) -> str:
    return ", ".join(f"{key} {value}" for key, value in changes.items())
