"""Sorts a detector's errors into the kinds of TIDE (Bolya et al., 2020). pycocotools matches and scores."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from pycocotools import mask as mask_utils

from ...data.dataset import Dataset
from ...data.records import Annotation
from .scores import Detections, evaluate_boxes, mean_precision

NOTHING = "(nothing)"
_MATCH, _TOUCH = 0.5, 0.1
MEANINGS = {
    "class": "on an object, with another class",
    "position": "of the right class, but overlapping too little",
    "both": "near an object of another class",
    "duplicate": "on an object that was already found",
    "background": "on no object",
    "miss": "an object that no detection comes near",
}


@dataclass(frozen=True)
class Error:
    kind: str
    image: int
    # Places in that image's lists.
    detection: int | None
    truth: int | None


def find_errors(dataset: Dataset, detections: Sequence[Detections]) -> list[Error]:
    """Within an image, they come in falling order of score."""
    _, outcomes = evaluate_boxes(dataset, detections)
    errors = []
    for image, (record, found, (false, missed)) in enumerate(
        zip(dataset.records, detections, outcomes, strict=True)
    ):
        places = [place for place, item in enumerate(record["annotations"]) if not item["iscrowd"]]
        objects = [record["annotations"][place] for place in places]
        labels, overlaps = (
            np.array([item["category_id"] for item in objects]),
            _overlaps(found, objects),
        )
        for index in sorted(false, key=lambda index: -found[index]["score"]):
            kind, nearest = _kind(overlaps[index], labels == found[index]["category_id"])
            truth = (
                places[nearest]
                if kind in ("class", "position") and places[nearest] in missed
                else None
            )
            errors.append(Error(kind, image, index, truth))
        explained = {error.truth for error in errors[len(errors) - len(false) :]}
        errors += [Error("miss", image, None, place) for place in sorted(missed - explained)]
    return errors


def ap50_after_mending(
    dataset: Dataset, detections: Sequence[Detections], errors: Sequence[Error]
) -> float:
    """The AP50 with these errors mended. The first on a missed object finds it, and the rest are dropped."""
    found: list[dict[int, Annotation]] = [dict(enumerate(own)) for own in detections]
    objects = [dict(enumerate(record["annotations"])) for record in dataset.records]
    mended = set()
    for error in errors:
        if error.detection is None:
            objects[error.image].pop(error.truth or 0)
        elif error.truth is None or (error.image, error.truth) in mended:
            del found[error.image][error.detection]
        else:
            true = objects[error.image][error.truth]
            found[error.image][error.detection] = {
                **found[error.image][error.detection],
                "bbox": true["bbox"],
                "category_id": true["category_id"],
            }
            mended.add((error.image, error.truth))
    records = [
        record | {"annotations": [*own.values()]}
        for record, own in zip(dataset.records, objects, strict=True)
    ]
    precision, _ = evaluate_boxes(
        replace(dataset, records=records), [[*own.values()] for own in found]
    )
    return mean_precision(precision) or 0


def answers_in(
    objects: Sequence[Annotation], found: Detections, classes: Sequence[str]
) -> list[tuple[str, str]]:
    """The true and the predicted class of each box, matched by overlap with the right class first."""
    real, crowds = ([item for item in objects if item["iscrowd"] == crowd] for crowd in (0, 1))
    found = sorted(found, key=lambda item: -item["score"])
    overlaps, labels = _overlaps(found, real), np.array([item["category_id"] for item in real])
    truths: dict[int, int] = {}
    for same_class in (True, False):
        for index, item in enumerate(found):
            row = overlaps[index] * ((labels == item["category_id"]) == same_class)
            if index not in truths and row.max(initial=0) >= _MATCH:
                truths[index] = int(row.argmax())
                overlaps[:, truths[index]] = 0
    in_crowds = _overlaps(found, crowds).max(axis=1, initial=0) >= _MATCH
    answers = [
        (
            classes[labels[truths[index]]] if index in truths else NOTHING,
            classes[item["category_id"]],
        )
        for index, item in enumerate(found)
        if index in truths or not in_crowds[index]
    ]
    return answers + [
        (classes[labels[place]], NOTHING)
        for place in sorted({*range(len(real))} - {*truths.values()})
    ]


def _overlaps(found: Detections, objects: Sequence[Annotation]) -> np.ndarray:
    boxes = ([item["bbox"] for item in own] for own in (found, objects))
    return np.reshape(
        mask_utils.iou(*boxes, [item["iscrowd"] for item in objects]), (len(found), len(objects))
    )


def _kind(overlaps: np.ndarray, same_class: np.ndarray) -> tuple[str, int]:
    """Of a false detection, and the object that it was meant for."""
    own, others = overlaps * same_class, overlaps * ~same_class
    if overlaps.max(initial=0) < _TOUCH:
        return "background", 0
    if _TOUCH <= own.max() < _MATCH and others.max() < _MATCH:
        return "position", int(own.argmax())
    if others.max() >= _MATCH:
        return "class", int(others.argmax())
    return "duplicate" if own.max() >= _MATCH else "both", 0
