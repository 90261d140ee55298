"""COCO's AP, computed by pycocotools on the cleaned records."""

import io
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout
from typing import cast

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from ...data.dataset import Dataset
from ...data.formats.coco.reader import id_order
from ...data.records import Annotation, Json, Record
from ..results import Results, Scores
from .objects import objects_among

# One image's detections.
Detections = list[Annotation]
# For each image's index, some indices into its detections or its annotations.
_Indices = dict[int, set[int]]

COCO_LIMIT = 100
_KEYPOINT_LIMIT = 20
# Where each score lies among pycocotools' IoU thresholds and its ranges of area.
_SCORES = {
    "AP": (..., "all"),
    "AP50": (0, "all"),
    "AP75": (5, "all"),
    "APs": (..., "small"),
    "APm": (..., "medium"),
    "APl": (..., "large"),
}


def detection_limit(records: Iterable[Record]) -> int:
    """Returns how many detections an image to score.

    That is COCO's 100, or if an image has more objects, half as many again in whole hundreds.
    """
    most = 0
    for record in records:
        most = max(most, sum(not item["iscrowd"] for item in record.get("annotations", ())))
    if most <= COCO_LIMIT:
        return COCO_LIMIT
    return COCO_LIMIT * math.ceil(1.5 * most / COCO_LIMIT)


def coco_scores(
    dataset: Dataset,
    detections: Sequence[Detections],
    kinds: Sequence[str],
    sigmas: Sequence[float] = (),
) -> Results:
    """Scores detections by COCO's protocol.

    Args:
        dataset: the ground truth.
        detections: one list for each of the dataset's records.
        kinds: any of "bbox", "segm" and "keypoints".
        sigmas: the OKS sigma of each keypoint.

    Returns:
        The APs of each kind in percent, or None where there is nothing to be found. With "bbox",
        also the best F1 and its threshold.
    """
    results: dict[str, Scores] = {}
    for kind in kinds:
        evaluation = _evaluate(dataset, detections, kind, sigmas)
        if kind == "bbox" and (best := _best_f1(dataset, detections)):
            results["best_f1"] = best
        # pycocotools' own summary knows only the limit of 100.
        precision = evaluation.eval["precision"][..., 0]  # (IoU, recall, class, area)
        areas = evaluation.params.areaRngLbl
        results[kind] = {
            name: mean_precision(precision[ious, :, :, areas.index(area)])
            for name, (ious, area) in _SCORES.items()
            if area in areas
        }
        for name, ap in zip(dataset.classes, precision[..., 0].mean(axis=(0, 1)), strict=True):
            results[kind][f"AP-{name}"] = mean_precision(ap)
    return cast(Results, {**results, "max_detections": detection_limit(dataset.records)})


def evaluate_boxes(
    dataset: Dataset, detections: Sequence[Detections]
) -> tuple[np.ndarray, _Indices, _Indices]:
    """Matches the detections of each of the dataset's records to its boxes, at an IoU of 0.5.

    Returns:
        The precision of shape (recalls, classes), the false detections and the missed objects.
    """
    evaluation = _evaluate(dataset, detections, "bbox", only_ap50=True)
    return (
        evaluation.eval["precision"][0, :, :, 0, 0],
        _unmatched(evaluation, evaluation.cocoDt, "dt"),
        _unmatched(evaluation, evaluation.cocoGt, "gt"),
    )


def mean_precision(precision: np.ndarray) -> float | None:
    """Averages pycocotools' precisions in percent, without the -1 that stands for no object."""
    known = precision[precision > -1]
    if not known.size:
        return None
    return float(100 * known.mean())


def _evaluate(
    dataset: Dataset,
    detections: Sequence[Detections],
    kind: str,
    sigmas: Sequence[float] = (),
    only_ap50: bool = False,
) -> COCOeval:
    # pycocotools breaks ties between equal scores by image id, so the images keep that order.
    records = sorted(enumerate(dataset.records), key=lambda pair: id_order(pair[1]["image_id"]))
    fields = ("category_id", "score", "segmentation" if kind == "segm" else kind)
    images = []
    truths: list[Json] = []
    found = []
    for image_id, (image, record) in enumerate(records):
        images.append({**record, "id": image_id})
        for index, item in enumerate(record["annotations"] + _unlabelled_crowds(record)):
            truth = _as_truth(item, kind, len(sigmas))
            # Ids start at 1, since pycocotools takes a match with annotation 0 for no match.
            truth |= {"id": len(truths) + 1, "image_id": image_id, "origin": (image, index)}
            truths.append(truth)
        for index, item in enumerate(detections[image]):
            if "verified" not in record or item["category_id"] in record["verified"]:
                # Given a box too, pycocotools would take a mask's area from that.
                entry = {key: value for key, value in item.items() if key in fields}
                found.append(entry | {"image_id": image_id, "origin": (image, index)})

    with redirect_stdout(io.StringIO()):
        coco = COCO()
        categories = [{"id": label} for label in range(len(dataset.classes))]
        coco.dataset = {"images": images, "categories": categories, "annotations": truths}
        coco.createIndex()
        evaluation = COCOeval(coco, coco.loadRes(found) if found else COCO(), kind)
        params = evaluation.params
        params.kpt_oks_sigmas = np.array(sigmas)
        if kind == "keypoints":
            params.maxDets = [_keypoint_limit(dataset.records)]
        else:
            params.maxDets = [detection_limit(dataset.records)]
        if only_ap50:
            params.iouThrs = params.iouThrs[:1]
            params.areaRng = params.areaRng[:1]
        evaluation.evaluate()
        evaluation.accumulate()
    return evaluation


def _unlabelled_crowds(record: Record) -> list[Annotation]:
    """Where not every object of a class is marked, a crowd over the image excuses the rest."""
    box = [0.0, 0.0, record["width"], record["height"]]
    return [
        Annotation(category_id=label, bbox=box, area=box[2] * box[3], iscrowd=1)
        for label in record.get("partly_labelled", ())
    ]


def _as_truth(item: Annotation, kind: str, num_keypoints: int) -> Json:
    truth: Json = dict(item)
    if kind == "keypoints":
        truth["keypoints"] = item.get("keypoints") or [0] * 3 * num_keypoints
        truth["num_keypoints"] = sum(visibility > 0 for visibility in truth["keypoints"][2::3])
    elif kind == "segm" and "segmentation" not in item:
        # As a crowd, an object without a mask is neither missed nor makes a detection on it wrong.
        x, y, width, height = item["bbox"]
        truth["segmentation"] = [[x, y, x + width, y, x + width, y + height, x, y + height]]
        truth["iscrowd"] = 1
    return truth


def _keypoint_limit(records: Iterable[Record]) -> int:
    """COCO scores 20 detections an image, and never labels the keypoints of more."""
    most = 0
    for record in records:
        most = max(most, sum(any(item.get("keypoints", ())) for item in record["annotations"]))
    if most <= _KEYPOINT_LIMIT:
        return _KEYPOINT_LIMIT
    return 2 * most


def _unmatched(evaluation: COCOeval, coco: COCO, side: str) -> _Indices:
    indices = defaultdict(set)
    for entry in filter(None, evaluation.evalImgs):
        excused = np.logical_or(entry[f"{side}Matches"], entry[f"{side}Ignore"])[0]
        for number in np.compress(~excused, entry[f"{side}Ids"]):
            image, index = coco.anns[number]["origin"]
            indices[image].add(index)
    return indices


def _best_f1(dataset: Dataset, detections: Sequence[Detections]) -> Scores:
    """Of the objects that a user gets, at an IoU of 0.5. Empty if nothing was found."""
    evaluation = _evaluate(dataset, list(map(objects_among, detections)), "bbox", only_ap50=True)
    columns = [np.empty((2, 0))]
    num_objects = 0
    for entry in filter(None, evaluation.evalImgs):
        counted = entry["dtIgnore"][0] == 0
        columns.append(np.stack([entry["dtScores"], entry["dtMatches"][0] > 0])[:, counted])
        num_objects += np.sum(entry["gtIgnore"] == 0)
    table = np.hstack(columns)
    scores, hits = table[:, np.argsort(-table[0])]
    if not hits.any():
        return {}

    # Equal scores stand or fall together.
    ends = np.flatnonzero(np.diff(scores, append=-np.inf))
    correct = hits.cumsum()
    last = ends[np.argmax(correct[ends] / (ends + 1 + num_objects))]
    shares = {
        "F1": 2 / (last + 1 + num_objects),
        "precision": 1 / (last + 1),
        "recall": 1 / num_objects,
    }
    percentages = {name: float(100 * correct[last] * share) for name, share in shares.items()}
    return {"threshold": float(scores[last]), **percentages}
