"""Sorts a detector's errors into the kinds of TIDE (Bolya et al., 2020), for the report."""

from collections import Counter
from collections.abc import Sequence
from typing import cast

import numpy as np
from PIL import Image, ImageOps
from pycocotools import mask as mask_utils

from ...analysis.report.predictions import DetectorErrors
from ...data.dataset import Dataset
from ...data.findings import Findings
from ...data.records import Annotation, Json, Record
from ...errors import InputError
from ..results import as_percent
from .objects import count_classes, in_words, objects_among
from .pictures import draw_ground_truth, draw_objects
from .results import group_by_image
from .scores import (
    Detections,
    best_f1,
    evaluate,
    matches,
    summarize,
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
    dataset: Dataset, entries: Sequence[Json], score: float | None
) -> DetectorErrors:
    """Analyses the errors in a results file.

    Args:
        dataset: the data that the results were made from.
        entries: the contents of the results file.
        score: the box AP that was recorded with the results.

    Returns:
        The precision curves, the cost of each kind of error, the confusions and the worst images.

    Raises:
        InputError: if the results were made from other data.
    """
    detections = group_by_image(dataset, map(dict, entries), Findings(dataset.source))
    is_complete = 0 < len(entries) == sum(map(len, detections))
    evaluation = evaluate(dataset, detections)
    own_ap = as_percent(summarize(evaluation)["AP"])
    # Two splits often use the same ids and names, but never give the same score.
    if not is_complete or abs((own_ap or 0) - (score or 0)) > 1e-3:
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

    precision = cast(Json, evaluation.eval)["precision"]  # By IoU, recall, class, area and limit.
    curves = {}
    by_threshold = [("all classes", threshold_curves(table, counts))]
    for label in counts.nonzero()[0]:
        name = dataset.classes[label]
        curves[name] = precision[0, :, label, 0, 0]
        by_threshold.append((name, threshold_curves(table[:, table[1] == label], counts[label])))
    return DetectorErrors(threshold, curves, by_threshold, kinds, confusions, examples)


def confusion_pairs(
    objects: Sequence[Annotation], found: Detections, classes: Sequence[str]
) -> list[tuple[str, str]]:
    """Returns the true and the predicted class of each box in one image.

    ``found`` is ordered by falling score. Boxes are matched by overlap, those of the same class
    first. An unmatched box is paired with ``NOTHING``, unless it is a crowd or a detection in one.
    """
    is_crowd = np.array([item["iscrowd"] for item in objects], bool)
    alike = np.equal.outer([d["category_id"] for d in found], [o["category_id"] for o in objects])
    ious = mask_utils.iou([d["bbox"] for d in found], [o["bbox"] for o in objects], is_crowd)
    ious = np.reshape(ious, alike.shape)
    partners: dict[int, int] = {}
    for allowed in (alike, ~alike):
        for index, row in enumerate(ious * allowed * ~is_crowd):
            row[list(partners.values())] = 0
            if row.max(initial=0) >= _FOREGROUND_IOU:
                partners.setdefault(index, row.argmax())

    pairs = []
    for index, item in enumerate(found):
        predicted = classes[item["category_id"]]
        if index in partners:
            pairs.append((classes[objects[partners[index]]["category_id"]], predicted))
        elif ious[index, is_crowd].max(initial=0) < _FOREGROUND_IOU:
            pairs.append((NOTHING, predicted))
    for index, item in enumerate(objects):
        if not item["iscrowd"] and index not in partners.values():
            pairs.append((classes[item["category_id"]], NOTHING))
    return pairs


def _draw_example(
    record: Record, found: Detections, classes: Sequence[str]
) -> tuple[str, str, Image.Image]:
    picture = draw_objects(record, found, classes)
    draw_ground_truth(picture, record, classes)
    predicted = in_words(count_classes(found), classes) or "nothing"
    annotated = in_words(count_classes(record["annotations"]), classes) or "nothing"
    caption = f"Found: {predicted}. Annotated: {annotated}."
    return record["name"], caption, ImageOps.contain(picture, _EXAMPLE_SIZE)
