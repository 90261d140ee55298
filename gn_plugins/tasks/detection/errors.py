"""Sorts a detector's errors into the kinds of TIDE (Bolya et al., 2020), for the report."""

from collections import Counter
from collections.abc import Sequence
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
from .scores import (
    Detections,
    best_f1,
    evaluate,
    matches,
    mean_precision,
    precisions,
    threshold_curves,
)

NOTHING = "(nothing)"
_FOREGROUND_IOU = 0.5
_DEFAULT_THRESHOLD = 0.5
_NUM_EXAMPLES = 6
_EXAMPLE_SIZE = (640, 640)
# By TIDE's names.
_KINDS = {
    "Cls": ("class", "on an object, with another class"),
    "Loc": ("position", "of the right class, but overlapping too little"),
    "Both": ("both", "near an object of another class"),
    "Dupe": ("duplicate", "on an object that was already found"),
    "Bkg": ("background", "on no object"),
    "Miss": ("miss", "an object that no detection comes near"),
}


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
    evaluation = evaluate(dataset, detections)
    precision = precisions(evaluation)[..., 0]
    # Two splits often use the same ids and names, but never give the same score.
    if not any(detections) or abs((mean_precision(precision) or 0) - (box_ap or 0)) > 1e-3:
        raise InputError(
            f"The predictions were not scored against {dataset.source}: name their data with --val."
        )
    table, counts = matches(dataset, detections)
    threshold = best_f1(table, counts).get("threshold") or _DEFAULT_THRESHOLD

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

    costs = evaluation.tide_errors()["delta_ap"]
    numbers = evaluate(dataset, confident).tide_errors()["counts"]
    kinds = [[*words, numbers[kind], max(100 * costs[kind], 0.0)] for kind, words in _KINDS.items()]

    curves = {}
    by_threshold = [("all classes", threshold_curves(table, counts))]
    for label in counts.nonzero()[0]:
        name = dataset.classes[label]
        curves[name] = precision[0, :, label]
        by_threshold.append((name, threshold_curves(table[:, table[1] == label], counts[label])))
    return DetectorErrors(threshold, curves, by_threshold, kinds, confusions, examples)


def confusion_pairs(
    objects: Sequence[Annotation], found: Detections, classes: Sequence[str]
) -> list[tuple[str, str]]:
    """Returns the true and the predicted class of each box in one image.

    ``found`` is ordered by falling score. Boxes are matched by overlap, those of the same class
    first. An unmatched box is paired with ``NOTHING``, unless it is a crowd or a detection in one.
    """
    same_class, other_class, in_crowd = _box_ious(found, objects)
    partners: dict[int, int] = {}
    for ious in (same_class, other_class):
        for index, row in enumerate(ious):
            row[list(partners.values())] = 0
            if row.max(initial=0) >= _FOREGROUND_IOU:
                partners.setdefault(index, row.argmax())

    pairs = []
    for index, item in enumerate(found):
        predicted = classes[item["category_id"]]
        if index in partners:
            pairs.append((classes[objects[partners[index]]["category_id"]], predicted))
        elif in_crowd[index].max(initial=0) < _FOREGROUND_IOU:
            pairs.append((NOTHING, predicted))
    for index, item in enumerate(objects):
        if not item["iscrowd"] and index not in partners.values():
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


def _group_by_image(dataset: Dataset, entries: Sequence[Json]) -> list[Detections]:
    """Returns no detections if an entry is of an image or a class that the dataset lacks."""
    indices = {(id_key(r["image_id"]), r["name"]): i for i, r in enumerate(dataset.records)}
    labels = {name: label for label, name in enumerate(dataset.classes)}
    detections: list[Detections] = [[] for _ in dataset.records]
    for entry in entries:
        index = indices.get((id_key(entry["image_id"]), entry["file_name"]))
        if index is None or entry["category_name"] not in labels:
            return [[] for _ in dataset.records]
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
