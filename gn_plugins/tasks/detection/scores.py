"""COCO's AP, computed by pycocotools on the cleaned records."""

import io
import math
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout
from typing import Any, cast

import numpy as np
from pycocotools import mask as mask_utils
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from ...data.dataset import Dataset
from ...data.formats.coco.objects import as_rle
from ...data.formats.coco.reader import id_order
from ...data.records import Annotation, Json, Record
from ..results import Results, Scores

# One image's detections.
Detections = list[Annotation]

COCO_LIMIT, _KEYPOINT_LIMIT = 100, 20
# Where each score lies among pycocotools' IoU thresholds and its ranges of area.
_SCORES: dict[str, tuple[slice, str]] = {
    "AP": (slice(None), "all"),
    "AP50": (slice(0, 1), "all"),
    "AP75": (slice(5, 6), "all"),
    "APs": (slice(None), "small"),
    "APm": (slice(None), "medium"),
    "APl": (slice(None), "large"),
}


def detection_limit(records: Iterable[Record]) -> int:
    """COCO's 100 detections an image, or for more crowded images half as many again as their objects."""
    most = max((sum(not item["iscrowd"] for item in r.get("annotations", ())) for r in records), default=0)
    return COCO_LIMIT if most <= COCO_LIMIT else COCO_LIMIT * math.ceil(1.5 * most / COCO_LIMIT)


def coco_scores(
    dataset: Dataset, detections: Sequence[Detections], kinds: Sequence[str], sigmas: Sequence[float] = ()
) -> Results:
    """Percent scores for each of ``kinds`` ("bbox", "segm", "keypoints"); None if nothing is to be found."""
    # pycocotools breaks ties between equal scores by image id, so the images keep that order.
    order = sorted(
        range(len(dataset.records)), key=lambda index: id_order(dataset.records[index]["image_id"])
    )
    records = [dataset.records[index] for index in order]
    results: dict[str, Scores] = {}
    limit = detection_limit(records)
    for kind in kinds:
        truth = [
            [_truth(item, record, kind, len(sigmas)) for item in _annotated(record)] for record in records
        ]
        found = [
            [_found(item, kind) for item in _verified(dataset.records[index], detections[index])]
            for index in order
        ]
        with redirect_stdout(io.StringIO()):
            evaluation = COCOeval(_indexed(records, truth, dataset), _indexed(records, found, dataset), kind)
            if kind == "keypoints":
                evaluation.params.kpt_oks_sigmas = np.array(sigmas)
            evaluation.params.maxDets = [_keypoint_limit(records) if kind == "keypoints" else limit]
            evaluation.evaluate()
            evaluation.accumulate()
        # Its axes are IoU, recall, class and area. pycocotools' own summary knows only the limit of 100.
        precision, areas = evaluation.eval["precision"][..., 0], evaluation.params.areaRngLbl
        results[kind] = {
            name: _mean(precision[ious, :, :, areas.index(area)])
            for name, (ious, area) in _SCORES.items()
            if area in areas
        }
        per_class = np.mean(precision[..., 0], axis=(0, 1))
        results[kind] |= {
            f"AP-{name}": _percent(ap) for name, ap in zip(dataset.classes, per_class, strict=True)
        }
    return cast(Results, {**results, "max_detections": limit})


def _annotated(record: Record) -> list[Annotation]:
    """Where not every object of a class is marked, a crowd over the image excuses further detections."""
    whole = [0.0, 0.0, record["width"], record["height"]]
    crowds = [
        Annotation(category_id=label, bbox=whole, area=whole[2] * whole[3], iscrowd=1)
        for label in record.get("partly_labelled", ())
    ]
    return record["annotations"] + crowds


def _verified(record: Record, found: Detections) -> Detections:
    return (
        [item for item in found if item["category_id"] in record["verified"]]
        if "verified" in record
        else found
    )


def _mean(precision: np.ndarray) -> float | None:
    known = precision[precision > -1]
    return _percent(np.mean(known)) if known.size else None


def _keypoint_limit(records: Sequence[Record]) -> int:
    """COCO scores 20 an image, and never labels the keypoints of more."""
    most = max((sum(any(item.get("keypoints", ())) for item in r["annotations"]) for r in records), default=0)
    return _KEYPOINT_LIMIT if most <= _KEYPOINT_LIMIT else 2 * most


def _truth(item: Any, record: Record, kind: str, keypoints: int) -> Json:
    if kind == "keypoints":
        points = item.get("keypoints") or [0] * 3 * keypoints
        return item | {"keypoints": points, "num_keypoints": sum(shown > 0 for shown in points[2::3])}
    if kind == "bbox" or "segmentation" in item:
        return item
    # As a crowd, an object without a mask is neither missed nor makes a detection on it wrong.
    x, y, width, height = item["bbox"]
    outline = [[x, y, x + width, y, x + width, y + height, x, y + height]]
    return item | {"iscrowd": 1, "segmentation": as_rle(outline, (record["height"], record["width"]))}


def _found(item: Any, kind: str) -> Json:
    if kind == "keypoints":
        area = float(np.ptp(item["keypoints"][::3]) * np.ptp(item["keypoints"][1::3]))
    else:
        area = (
            item["bbox"][2] * item["bbox"][3]
            if kind == "bbox"
            else float(mask_utils.area(item["segmentation"]))
        )
    return item | {"area": area, "iscrowd": 0}


def _indexed(records: list[Record], objects: list[list[Json]], dataset: Dataset) -> COCO:
    """Ids are ours and start at 1: pycocotools takes a match with annotation 0 for no match."""
    annotations = [item | {"image_id": image} for image, items in enumerate(objects, 1) for item in items]
    for number, item in enumerate(annotations, 1):
        item["id"] = number
    coco = COCO()
    coco.dataset = {
        "images": [
            {"id": image, "height": record["height"], "width": record["width"]}
            for image, record in enumerate(records, 1)
        ],
        "categories": [{"id": label} for label in range(len(dataset.classes))],
        "annotations": annotations,
    }
    coco.createIndex()
    return coco


def _percent(score: float) -> float | None:
    return float(100 * score) if score >= 0 else None
