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
    most = max(
        (sum(not item["iscrowd"] for item in r.get("annotations", ())) for r in records), default=0
    )
    return COCO_LIMIT if most <= COCO_LIMIT else COCO_LIMIT * math.ceil(1.5 * most / COCO_LIMIT)


def coco_scores(
    dataset: Dataset,
    detections: Sequence[Detections],
    kinds: Sequence[str],
    sigmas: Sequence[float] = (),
) -> Results:
    """Percent scores for each of ``kinds`` ("bbox", "segm", "keypoints"); None if nothing is to be found."""
    results: dict[str, Scores] = {}
    for kind in kinds:
        evaluation = _evaluated(dataset, detections, kind, sigmas)
        if kind == "bbox" and (best := _best_f1(evaluation)):
            results["best_f1"] = best
        # Its axes are IoU, recall, class and area. pycocotools' own summary knows only the limit of 100.
        precision, areas = evaluation.eval["precision"][..., 0], evaluation.params.areaRngLbl
        results[kind] = {
            name: mean_precision(precision[ious, :, :, areas.index(area)])
            for name, (ious, area) in _SCORES.items()
            if area in areas
        }
        per_class = np.mean(precision[..., 0], axis=(0, 1))
        results[kind] |= {
            f"AP-{name}": _percent(ap) for name, ap in zip(dataset.classes, per_class, strict=True)
        }
    return cast(Results, {**results, "max_detections": detection_limit(dataset.records)})


def evaluate_boxes(
    dataset: Dataset, detections: Sequence[Detections]
) -> tuple[np.ndarray, list[tuple[set[int], set[int]]]]:
    """At an IoU of 0.5: the precision by recall and class, and each image's false and missed boxes."""
    evaluation = _evaluated(dataset, detections, "bbox", (), only_ap50=True)
    outcomes: list[tuple[set[int], set[int]]] = [(set(), set()) for _ in dataset.records]
    for entry in filter(None, evaluation.evalImgs):
        for side, (name, coco) in enumerate((("dt", evaluation.cocoDt), ("gt", evaluation.cocoGt))):
            unmatched = (entry[f"{name}Matches"][0] == 0) & (np.ravel(entry[f"{name}Ignore"]) == 0)
            for number in np.array(entry[f"{name}Ids"], int)[unmatched].tolist():
                image, place = coco.anns[number]["place"]
                outcomes[image][side].add(place)
    return evaluation.eval["precision"][0, :, :, 0, 0], outcomes


def _evaluated(
    dataset: Dataset,
    detections: Sequence[Detections],
    kind: str,
    sigmas: Sequence[float],
    only_ap50: bool = False,
) -> COCOeval:
    # pycocotools breaks ties between equal scores by image id, so the images keep that order.
    order = sorted(
        range(len(dataset.records)), key=lambda index: id_order(dataset.records[index]["image_id"])
    )
    records, truth, found = [dataset.records[index] for index in order], [], []
    for index, record in zip(order, records, strict=True):
        truth.append(
            [
                _truth(item, record, kind, len(sigmas)) | {"place": (index, place)}
                for place, item in enumerate(_annotated(record))
            ]
        )
        found.append(
            [
                _found(item, kind) | {"place": (index, place)}
                for place, item in enumerate(detections[index])
                if _is_judged(record, item)
            ]
        )
    with redirect_stdout(io.StringIO()):
        evaluation = COCOeval(
            _indexed(records, truth, dataset), _indexed(records, found, dataset), kind
        )
        options = evaluation.params
        options.kpt_oks_sigmas = np.array(sigmas)
        options.maxDets = [
            _keypoint_limit(records) if kind == "keypoints" else detection_limit(records)
        ]
        if only_ap50:
            options.iouThrs, options.areaRng = options.iouThrs[:1], options.areaRng[:1]
        evaluation.evaluate()
        evaluation.accumulate()
    return evaluation


def _best_f1(evaluation: COCOeval) -> Scores:
    """Over all classes, at an IoU of 0.5. Empty if nothing was found."""
    entries = [
        entry
        for entry in evaluation.evalImgs
        if entry and entry["aRng"] == evaluation.params.areaRng[0]
    ]
    columns = [
        np.stack([e["dtScores"], e["dtMatches"][0] > 0])[:, ~e["dtIgnore"][0].astype(bool)]
        for e in entries
    ]
    scores, hits = np.concatenate([np.empty((2, 0)), *columns], axis=1)
    if not hits.any():
        return {}
    objects, order = (
        sum(int((entry["gtIgnore"] == 0).sum()) for entry in entries),
        np.argsort(-scores),
    )
    ends = np.flatnonzero(
        np.diff(scores[order], append=-np.inf)
    )  # Equal scores stand or fall together.
    right, kept = hits[order].cumsum()[ends], ends + 1
    best = (right / (kept + objects)).argmax()
    shares = {"F1": 2 / (kept[best] + objects), "precision": 1 / kept[best], "recall": 1 / objects}
    percentages = {name: float(100 * right[best] * share) for name, share in shares.items()}
    return {"threshold": float(scores[order][ends[best]]), **percentages}


def _annotated(record: Record) -> list[Annotation]:
    """Where not every object of a class is marked, a crowd over the image excuses further detections."""
    whole = [0.0, 0.0, record["width"], record["height"]]
    crowds = [
        Annotation(category_id=label, bbox=whole, area=whole[2] * whole[3], iscrowd=1)
        for label in record.get("partly_labelled", ())
    ]
    return record["annotations"] + crowds


def _is_judged(record: Record, item: Annotation) -> bool:
    return "verified" not in record or item["category_id"] in record["verified"]


def mean_precision(precision: np.ndarray) -> float | None:
    known = precision[precision > -1]
    return _percent(np.mean(known)) if known.size else None


def _keypoint_limit(records: Sequence[Record]) -> int:
    """COCO scores 20 an image, and never labels the keypoints of more."""
    most = max(
        (sum(any(item.get("keypoints", ())) for item in r["annotations"]) for r in records),
        default=0,
    )
    return _KEYPOINT_LIMIT if most <= _KEYPOINT_LIMIT else 2 * most


def _truth(item: Any, record: Record, kind: str, keypoints: int) -> Json:
    if kind == "keypoints":
        points = item.get("keypoints") or [0] * 3 * keypoints
        return item | {
            "keypoints": points,
            "num_keypoints": sum(shown > 0 for shown in points[2::3]),
        }
    if kind == "bbox" or "segmentation" in item:
        return item
    # As a crowd, an object without a mask is neither missed nor makes a detection on it wrong.
    x, y, width, height = item["bbox"]
    outline = [[x, y, x + width, y, x + width, y + height, x, y + height]]
    return item | {
        "iscrowd": 1,
        "segmentation": as_rle(outline, (record["height"], record["width"])),
    }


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
    annotations = [
        item | {"image_id": image} for image, items in enumerate(objects, 1) for item in items
    ]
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
