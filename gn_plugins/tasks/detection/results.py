"""COCO's results format: from a model's output to a file, and from a file to detections."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from detectron2.structures import Instances
from pycocotools import mask as mask_utils

from ...data.dataset import Dataset
from ...data.findings import Findings
from ...data.formats.coco.objects import Unusable, as_number, as_rle, clean_box, clean_mask
from ...data.formats.coco.reader import class_name, id_key
from ...data.records import Json, Record
from ...errors import InputError
from ...files import read_json
from .masks import paste_as_rle
from .scores import Detections

# A polygon without area.
_EMPTY_MASK = [[0.0] * 6]


def detections_of(instances: Instances) -> Detections:
    """Returns what ``detect`` found in one image as COCO's detections: XYWH boxes and RLE masks."""
    detections = instances_to_coco_json(instances, None)
    for item in detections:
        del item["image_id"]
    if instances.has("box_masks"):
        for item, mask, box in zip(
            detections, instances.box_masks, instances.pred_boxes, strict=True
        ):
            item["segmentation"] = paste_as_rle(mask, box, instances.image_size)
    return detections


def as_results(dataset: Dataset, predictions: Sequence[Detections]) -> list[Json]:
    """Builds the entries of a COCO results file.

    Args:
        dataset: gives the ids of the images and the classes.
        predictions: one list for each of the dataset's records.

    Returns:
        Entries in the dataset's ids, with names beside them. Classes without an id are left out.
    """
    entries = []
    for record, items in zip(dataset.records, predictions, strict=True):
        for item in items:
            entry = {
                "image_id": record["image_id"],
                "file_name": record["name"],
                **item,
                "category_id": dataset.category_ids[item["category_id"]],
                "category_name": dataset.classes[item["category_id"]],
            }
            if entry["category_id"] is not None:
                entries.append(entry)
    return entries


def read_results(path: Path, dataset: Dataset) -> tuple[list[Detections], list[str]]:
    """Reads and checks a COCO results file.

    Args:
        path: the file.
        dataset: the data that it is to be scored against.

    Returns:
        The detections of each of the dataset's records, and the kinds of score that they allow.
    """
    entries = read_json(path)
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise InputError(f"{path} is not a COCO results file, which is a list of detections.")
    findings = Findings(str(path))
    has_masks = any(entry.get("segmentation") for entry in entries)
    detections = group_by_image(dataset, entries, findings, has_masks)
    findings.require_sound()
    _require_pixel_boxes(path, dataset, detections)

    kinds = ["bbox"]
    if (has_masks or not entries) and dataset.has_masks():
        kinds.append("segm")
    return detections, kinds


def group_by_image(
    dataset: Dataset, entries: Iterable[Any], findings: Findings, check_masks: bool = False
) -> list[Detections]:
    """Turns the entries of a results file, in place, into the detections of each record.

    An unusable entry is an error in ``findings``. One that names an unknown class is left out.
    """
    lookup = _Lookup(dataset)
    detections: list[Detections] = [[] for _ in dataset.records]
    for position, entry in enumerate(entries, 1):
        try:
            index = lookup.image(entry)
            entry["category_id"] = lookup.label(entry)
            if entry["category_id"] is not None:
                _clean_detection(entry, dataset.records[index], check_masks)
                detections[index].append(entry)
        except Unusable as problem:
            findings.error(problem.args[0], f"detection {position}: {problem.args[1]}")
    return detections


class _Lookup:
    """Finds an entry's image and class. Names outrank ids, which may be of another numbering."""

    def __init__(self, dataset: Dataset) -> None:
        self.images = {}
        for index, record in enumerate(dataset.records):
            for name in (record["name"], ""):
                self.images[id_key(record["image_id"]), name] = index
        names = [_base_name(record["name"]) for record in dataset.records]
        counts = Counter(names)
        self.images_by_name = {name: i for i, name in enumerate(names) if counts[name] == 1}
        self.labels_by_id = {id_key(number): i for i, number in enumerate(dataset.category_ids)}
        self.labels_by_name = {class_name(name): i for i, name in enumerate(dataset.classes)}

    def image(self, entry: Json) -> int:
        image_id = entry.get("image_id")
        name = str(entry.get("file_name") or "")
        index = self.images.get((id_key(image_id), name))
        if index is None:
            index = self.images_by_name.get(_base_name(name))
        if index is None:
            raise Unusable("the image is not in the annotations", f"{name or image_id!r:.80}")
        return index

    def label(self, entry: Json) -> int | None:
        if "category_name" in entry:
            return self.labels_by_name.get(class_name(entry["category_name"]))
        category_id = entry.get("category_id")
        label = self.labels_by_id.get(id_key(category_id))
        if label is None:
            raise Unusable("category_id is not among the categories", f"{category_id!r:.60}")
        return label


def _base_name(name: str) -> str:
    return PurePosixPath(name.replace("\\", "/")).name


def _clean_detection(entry: Json, record: Record, with_mask: bool) -> None:
    score = as_number(entry.get("score"))
    if not math.isfinite(score):
        raise Unusable("score must be a number", f"{entry.get('score')!r:.60}")
    entry["score"] = score
    box = entry.get("bbox")
    if with_mask:
        size = (record["height"], record["width"])
        mask, _ = clean_mask(entry.get("segmentation"), size)
        entry["segmentation"] = as_rle(mask or _EMPTY_MASK, size)
        box = box or mask_utils.toBbox(entry["segmentation"]).tolist()
    entry["bbox"] = clean_box(box)


def _require_pixel_boxes(path: Path, dataset: Dataset, detections: list[Detections]) -> None:
    """One odd box is the detector's own fault, but a whole file of them is another format."""
    boxes = np.array([item["bbox"] for item in chain(*detections)])
    if not boxes.size:
        return
    starts, extents = np.hsplit(boxes, 2)
    image_sizes = [(record["width"], record["height"]) for record in dataset.records]
    sizes = np.repeat(image_sizes, list(map(len, detections)), axis=0)
    fit_as_corners = np.all((starts <= extents) & (extents <= 1.05 * sizes))
    overflows = np.any(starts + extents > 1.1 * sizes, axis=1)
    if boxes.max() <= 1:
        form = "fractions of the image"
    elif fit_as_corners and overflows.mean() >= 0.25:
        form = "corners [x1, y1, x2, y2]"
    else:
        return
    raise InputError(
        f"{path}: the boxes are {form}, but bbox must be [x, y, width, height] in pixels."
    )
