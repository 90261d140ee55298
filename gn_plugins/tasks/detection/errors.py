"""Sorts a detector's errors into the kinds of TIDE (Bolya et al., 2020), for the report."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from PIL import Image, ImageOps
from pycocotools import mask as mask_utils

from ...analysis.report.predictions import DetectorErrors
from ...data.dataset import Dataset
from ...data.formats.coco.reader import id_key
from ...data.records import Annotation, Json, Record
from ...errors import InputError, capped
from ..fonts import keyed
from .objects import objects_among
from .pictures import draw_ground_truth, draw_objects
from .scores import Detections, coco_scores, evaluate_boxes, mean_precision

NOTHING = "(nothing)"
_FOREGROUND_IOU = 0.5
_BACKGROUND_IOU = 0.1
_DEFAULT_THRESHOLD = 0.5
_NUM_EXAMPLES = 6
_EXAMPLE_SIZE = (640, 640)
_MEANINGS = {
    "class": "on an object, with another class",
    "position": "of the right class, but overlapping too little",
    "both": "near an object of another class",
    "duplicate": "on an object that was already found",
    "background": "on no object",
    "miss": "an object that no detection comes near",
}


@dataclass(frozen=True)
class Error:
    """A false detection, a missed object, or a false detection that explains a missed object."""

    kind: str
    image: int
    # Indices into that image's detections and annotations.
    detection: int | None
    truth: int | None


def explain_errors(
    dataset: Dataset, entries: Sequence[Json], box_ap: float | None
) -> DetectorErrors:
    """Analyses the errors in a results file.

    Args:
        dataset: the data that the results were made from.
        entries: the contents of the results file.
        box_ap: the AP that was recorded with the results.

    Returns:
        The precision curves, the cost of each kind of error, the confusions and the worst images.

    Raises:
        InputError: if the results were made from other data.
    """
    detections = _group_by_image(dataset, entries)
    results = None
    if any(detections):
        results = coco_scores(dataset, detections, ["bbox"])
    # Two splits often use the same ids and names, but never give the same score.
    if not results or abs((results["bbox"]["AP"] or 0) - (box_ap or 0)) > 1e-3:
        raise InputError(
            f"The predictions were not scored against {dataset.source}: name their data with --val."
        )
    threshold = results.get("best_f1", {}).get("threshold") or _DEFAULT_THRESHOLD

    confident = []
    confusions = []
    num_wrong = Counter[int]()
    for index, record in enumerate(dataset.records):
        confident.append(objects_among(detections[index], threshold))
        pairs = confusion_pairs(record["annotations"], confident[index], dataset.classes)
        confusions += [(*pair, record["name"]) for pair in pairs]
        num_wrong[index] = sum(true != predicted for true, predicted in pairs)
    examples = [
        _draw_example(dataset.records[index], confident[index], dataset.classes)
        for index, _ in num_wrong.most_common(_NUM_EXAMPLES)
    ]

    errors = find_errors(dataset, detections)
    counts = Counter(error.kind for error in find_errors(dataset, confident))
    kinds = {}
    for kind, meaning in _MEANINGS.items():
        ap50 = ap50_after_fixing(dataset, detections, [e for e in errors if e.kind == kind])
        kinds[kind] = meaning, counts[kind], max(ap50 - (results["bbox"]["AP50"] or 0), 0.0)

    curves = zip(dataset.classes, evaluate_boxes(dataset, detections)[0].T, strict=True)
    known_curves = {name: curve for name, curve in curves if curve[0] >= 0}
    return DetectorErrors(threshold, known_curves, kinds, confusions, examples)


def find_errors(dataset: Dataset, detections: Sequence[Detections]) -> list[Error]:
    """Lists the errors image by image: false detections by falling score, and then misses."""
    _, false_positives, missed = evaluate_boxes(dataset, detections)
    errors = []
    for image, found in enumerate(detections):
        same_class, other_class, _ = _box_ious(found, dataset.records[image]["annotations"])
        explained = set()
        for index in sorted(false_positives[image], key=lambda index: -found[index]["score"]):
            kind, truth = _classify_error(same_class[index], other_class[index])
            if truth not in missed[image]:
                truth = None
            explained.add(truth)
            errors.append(Error(kind, image, index, truth))
        errors += [Error("miss", image, None, index) for index in sorted(missed[image] - explained)]
    return errors


def ap50_after_fixing(
    dataset: Dataset, detections: Sequence[Detections], errors: Sequence[Error]
) -> float:
    """Returns the AP50, in percent, that the detections would have without ``errors``.

    The first false detection on a missed object is moved onto it, and all others are dropped.
    So are the objects that no detection came near.
    """
    found = [dict(enumerate(items)) for items in detections]
    objects = [dict(enumerate(record["annotations"])) for record in dataset.records]
    fixed = set()
    for error in errors:
        if error.detection is None:
            del objects[error.image][error.truth or 0]
        elif error.truth is None or (error.image, error.truth) in fixed:
            del found[error.image][error.detection]
        else:
            score = found[error.image][error.detection]["score"]
            found[error.image][error.detection] = {
                **objects[error.image][error.truth],
                "score": score,
            }
            fixed.add((error.image, error.truth))
    records = [
        record | {"annotations": list(items.values())}
        for record, items in zip(dataset.records, objects, strict=True)
    ]
    remaining = [list(items.values()) for items in found]
    return mean_precision(evaluate_boxes(replace(dataset, records=records), remaining)[0]) or 0


def confusion_pairs(
    objects: Sequence[Annotation], found: Detections, classes: Sequence[str]
) -> list[tuple[str, str]]:
    """Returns the true and the predicted class of each box in one image.

    ``found`` is ordered by falling score. Boxes are matched by overlap, those of the same class
    first. An unmatched box is paired with ``NOTHING``, unless it is a crowd or a detection in one.
    """
    same_class, other_class, in_crowd = _box_ious(found, objects)
    matches: dict[int, int] = {}
    for ious in (same_class, other_class):
        for index, row in enumerate(ious):
            row[list(matches.values())] = 0
            if row.max(initial=0) >= _FOREGROUND_IOU:
                matches.setdefault(index, row.argmax())

    pairs = []
    for index, item in enumerate(found):
        predicted = classes[item["category_id"]]
        if index in matches:
            pairs.append((classes[objects[matches[index]]["category_id"]], predicted))
        elif in_crowd[index].max(initial=0) < _FOREGROUND_IOU:
            pairs.append((NOTHING, predicted))
    for index, item in enumerate(objects):
        if not item["iscrowd"] and index not in matches.values():
            pairs.append((classes[item["category_id"]], NOTHING))
    return pairs


def _box_ious(found: Detections, objects: Sequence[Annotation]) -> list[np.ndarray]:
    """Returns the IoUs with objects of the same class, with those of another, and with crowds.

    Each has shape (detections, objects), and is 0 for the pairs of the other two kinds.
    """
    is_crowd = np.array([item["iscrowd"] for item in objects], bool)
    ious = mask_utils.iou([d["bbox"] for d in found], [o["bbox"] for o in objects], is_crowd)
    same = np.equal.outer([d["category_id"] for d in found], [o["category_id"] for o in objects])
    ious = np.reshape(ious, same.shape)
    kinds = (same & ~is_crowd, ~same & ~is_crowd, is_crowd)
    return [np.where(kind, ious, 0) for kind in kinds]


def _classify_error(same_class: np.ndarray, other_class: np.ndarray) -> tuple[str, int | None]:
    """From a false detection's IoUs, returns its kind and any object that it was meant for."""
    if np.max(same_class + other_class, initial=0) < _BACKGROUND_IOU:
        return "background", None
    if other_class.max() >= _FOREGROUND_IOU:
        return "class", int(other_class.argmax())
    if same_class.max() >= _FOREGROUND_IOU:
        return "duplicate", None
    if same_class.max() >= _BACKGROUND_IOU:
        return "position", int(same_class.argmax())
    return "both", None


def _group_by_image(dataset: Dataset, entries: Sequence[Json]) -> list[Detections]:
    """Returns no images if an entry is of an image or a class that the dataset lacks."""
    indices = {(id_key(r["image_id"]), r["name"]): i for i, r in enumerate(dataset.records)}
    labels = {name: label for label, name in enumerate(dataset.classes)}
    detections: list[Detections] = [[] for _ in dataset.records]
    for entry in entries:
        index = indices.get((id_key(entry["image_id"]), entry["file_name"]))
        if index is None or entry["category_name"] not in labels:
            return []
        item = entry | {"category_id": labels[entry["category_name"]]}
        detections[index].append(cast(Annotation, item))
    return detections


def _draw_example(
    record: Record, found: Detections, classes: Sequence[str]
) -> tuple[str, str, Image.Image]:
    picture = draw_objects(record, found, classes)
    draw_ground_truth(picture, record, classes)
    caption = (
        f"Found: {_list_classes(found, classes)}. "
        f"Annotated: {_list_classes(record['annotations'], classes)}."
    )
    return record["name"], caption, ImageOps.contain(picture, _EXAMPLE_SIZE)


def _list_classes(objects: Sequence[Annotation], classes: Sequence[str]) -> str:
    names = keyed(classes)
    counts = Counter(names[item["category_id"]] for item in objects)
    return capped([f"{name} ({count})" for name, count in sorted(counts.items())], 8) or "nothing"
