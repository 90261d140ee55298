"""COCO's AP, computed by hotcoco on the cleaned records. It gives pycocotools' results."""

import math
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, cast

import numpy as np
from hotcoco import COCO, COCOeval

from ...data.dataset import Dataset
from ...data.formats.coco.reader import id_order
from ...data.records import Annotation, Json, Record
from ...data.sources import collector_paused
from ..results import Results, Scores, as_percent
from .objects import objects_among

# One image's detections.
Detections = list[Annotation]

COCO_LIMIT = 100
_KEYPOINT_LIMIT = 20
_SCORES = ("AP", "AP50", "AP75", "APs", "APm", "APl")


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


@collector_paused()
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
        if kind == "bbox" and (best := best_f1(*matches(dataset, detections))):
            results["best_f1"] = best
        shares = summarize(evaluate(dataset, detections, kind, sigmas))
        results[kind] = {name: as_percent(shares[name]) for name in _SCORES if name in shares}
        for name in dataset.classes:
            results[kind][f"AP-{name}"] = as_percent(shares.get(f"AP/{name}", -1))
    return cast(Results, {**results, "max_detections": detection_limit(dataset.records)})


def summarize(evaluation: COCOeval) -> dict[str, float]:
    """Returns hotcoco's scores by its own names, such as "AP50" and "AP/cat"."""
    evaluation.accumulate()
    evaluation.summary_lines()  # Unlike summarize, it prints nothing.
    return evaluation.get_results(per_class=True)


def evaluate(
    dataset: Dataset,
    detections: Sequence[Detections],
    kind: str = "bbox",
    sigmas: Sequence[float] = (),
) -> COCOeval:
    """Matches detections to objects. Both get ids from 1, in the order in which they are listed."""
    # COCO breaks ties between equal scores by image id, so the images keep that order.
    records = dataset.records
    order = sorted(range(len(records)), key=lambda index: id_order(records[index]["image_id"]))
    # Given a box too, a mask's area would be taken from that.
    shape = "segmentation" if kind == "segm" else kind
    images = []
    truths: list[Json] = []
    found = []
    items: list[Any]
    for image, record, items in zip(np.argsort(order).tolist(), records, detections, strict=True):
        images.append({"id": image, "height": record.get("height"), "width": record.get("width")})
        for item in record["annotations"] + _unlabelled_crowds(record):
            place = {"id": len(truths) + 1, "image_id": image}
            truths.append(_as_truth(item, kind, len(sigmas)) | place)
        for item in _judged(record, items):
            label = item["category_id"]
            found.append(
                {
                    "image_id": image,
                    "category_id": label,
                    "score": item["score"],
                    shape: item[shape],
                }
            )

    categories = [{"id": label, "name": name} for label, name in enumerate(dataset.classes)]
    coco = COCO({"images": images, "categories": categories, "annotations": truths})
    evaluation = COCOeval(coco, coco.load_res(found), kind)
    evaluation.params.kpt_oks_sigmas = list(sigmas)
    limit = _keypoint_limit if kind == "keypoints" else detection_limit
    evaluation.params.max_dets = [limit(records)]
    evaluation.evaluate()
    return evaluation


def _judged(record: Record, items: Detections) -> list[Any]:
    """LVIS says of only some classes whether an image has them."""
    if "verified" not in record:
        return items
    return [item for item in items if item["category_id"] in record["verified"]]


def _unlabelled_crowds(record: Record) -> list[Annotation]:
    """Where not every object of a class is marked, a crowd over the image excuses the rest."""
    box = [0.0, 0.0, record["width"], record["height"]]
    return [
        Annotation(category_id=label, bbox=box, area=box[2] * box[3], iscrowd=1)
        for label in record.get("partly_labelled", ())
    ]


def _as_truth(item: Annotation, kind: str, num_keypoints: int) -> Json:
    truth: Json = dict(item)
    if kind != "segm":  # It would be decoded for nothing.
        truth.pop("segmentation", None)
    truth.pop("bbox_mode", None)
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


def matches(dataset: Dataset, detections: Sequence[Detections]) -> tuple[np.ndarray, np.ndarray]:
    """Judges the boxes that a user gets, at an IoU of 0.5.

    Returns:
        The score, the class and whether it is right of each box that counts, of shape (3, N) and
        by falling score. Also the number of objects of each class.
    """
    pairs = zip(dataset.records, detections, strict=True)
    kept = [_judged(record, objects_among(items)) for record, items in pairs]
    outcomes = evaluate(dataset, kept).image_diagnostics(score_thr=math.inf)["dt_status"]
    rows = [
        (item["score"], item["category_id"], outcomes[number] == "tp")
        for number, item in enumerate(chain(*kept), 1)
        if number in outcomes
    ]
    table = np.reshape(rows, (-1, 3)).T
    labels = [item["category_id"] for item in dataset.objects() if not item["iscrowd"]]
    return table[:, np.argsort(-table[0])], np.bincount(labels, minlength=len(dataset.classes))


def threshold_curves(table: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns each score of ``matches``, and the precision and the recall at it, as (3, N)."""
    scores, _, hits = table
    ends = np.flatnonzero(np.diff(scores, append=-np.inf))  # Equal scores stand or fall together.
    correct = hits.cumsum()[ends]
    return np.stack([scores[ends], correct / (ends + 1), correct / counts.sum()])


def best_f1(table: np.ndarray, counts: np.ndarray) -> Scores:
    """Takes what ``matches`` returns. The result is empty if nothing was found."""
    if not table[2].any():
        return {}
    thresholds, precision, recall = threshold_curves(table, counts)
    f1 = 2 * precision * recall / np.maximum(precision + recall, 1e-12)
    best = f1.argmax()
    shares = {"F1": f1, "precision": precision, "recall": recall}
    percentages = {name: float(100 * share[best]) for name, share in shares.items()}
    return {"threshold": float(thresholds[best]), **percentages}
