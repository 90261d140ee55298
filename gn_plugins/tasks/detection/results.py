"""COCO's results format, written and read."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from detectron2.modeling import detector_postprocess
from detectron2.structures import Instances
from pycocotools import mask as mask_utils

from ...data.dataset import Dataset
from ...data.findings import Findings
from ...data.formats.coco.objects import Unusable, as_number, as_rle, clean_box, clean_mask
from ...data.formats.coco.reader import class_name, id_key
from ...data.records import Annotation, Json, Record
from ...errors import InputError
from ...files import read_json
from .masks import pasted_rle
from .scores import Detections


def detections_of(instances: Instances, size: tuple[int, int] | None) -> Detections:
    """With ``size``, the image's own, this is from a model's output before its post-processing."""
    fields = instances.to("cpu").get_fields()
    if size is not None and "pred_masks" in fields:  # Or each would be pasted into a whole image.
        fields["box_masks"] = fields.pop("pred_masks")[:, 0]
    instances = Instances(instances.image_size, **fields)
    instances = instances if size is None else detector_postprocess(instances, *size)
    corners = instances.pred_boxes.tensor
    boxes = torch.cat([corners[:, :2], corners[:, 2:] - corners[:, :2]], dim=1)
    columns = zip(
        instances.pred_classes.tolist(), boxes.tolist(), instances.scores.tolist(), strict=True
    )
    detections = [
        Annotation(category_id=label, bbox=box, score=score) for label, box, score in columns
    ]
    for item, mask in zip(detections, fields.get("pred_masks", ()), strict=False):
        rle = mask_utils.encode(np.asfortranarray(mask, np.uint8))
        item["segmentation"] = rle | {"counts": rle["counts"].decode()}
    if "pred_keypoints" in fields:  # COCO counts pixels, and detectron2 measures from the corner.
        points = instances.pred_keypoints - torch.tensor([0.5, 0.5, 0])
        for item, own in zip(detections, points.flatten(1).tolist(), strict=True):
            item["keypoints"] = own
    if size is not None and "box_masks" in fields:
        for item, mask, box in zip(detections, instances.box_masks, corners, strict=True):
            item["segmentation"] = pasted_rle(mask, box, size)
    return detections


def as_results(dataset: Dataset, detections: Sequence[Detections]) -> list[Json]:
    """Entries in the dataset's own ids, with names beside them. Classes without an id are left out."""
    return [
        {"image_id": record["image_id"], "file_name": record["name"]}
        | dict(item)
        | {"category_id": dataset.category_ids[label], "category_name": dataset.classes[label]}
        for record, items in zip(dataset.records, detections, strict=True)
        for item in items
        if dataset.category_ids[label := item["category_id"]] is not None
    ]


def read_results(path: Path, dataset: Dataset) -> tuple[list[Detections], list[str]]:
    """The detections of each of the dataset's images, and the kinds of score that they allow."""
    entries = read_json(path)
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise InputError(f"{path} is not a COCO results file, which is a list of detections.")
    findings, lookup = Findings(str(path)), _Lookup(dataset)
    detections: list[Detections] = [[] for _ in dataset.records]
    masked = any(entry.get("segmentation") for entry in entries)
    for position, entry in enumerate(entries, 1):
        try:
            index, label = lookup.image(entry), lookup.label(entry)
            if label is not None:
                detections[index].append(
                    {**_detection(entry, dataset.records[index], masked), "category_id": label}
                )
        except Unusable as problem:
            findings.error(problem.args[0], f"detection {position}: {problem.args[1]}")
    findings.require_sound()
    _require_pixel_boxes(path, dataset, detections)
    return detections, ["bbox", "segm"] if (masked or not entries) and dataset.has_masks() else [
        "bbox"
    ]


class _Lookup:
    """Names, where an entry has them, outrank ids: ids from another numbering would score wrongly."""

    def __init__(self, dataset: Dataset) -> None:
        self.by_id = {
            id_key(record["image_id"]): index for index, record in enumerate(dataset.records)
        }
        self.names = [_bare(record["name"]) for record in dataset.records]
        counts = Counter(self.names)
        self.by_name = {name: index for index, name in enumerate(self.names) if counts[name] == 1}
        self.listed = [record["name"] for record in dataset.records]
        self.labels_by_id = {
            id_key(number): label for label, number in enumerate(dataset.category_ids)
        }
        self.labels_by_name = {name: label for label, name in enumerate(dataset.classes)}

    def image(self, entry: Json) -> int:
        index = self.by_id.get(id_key(entry.get("image_id")))
        name = entry.get("file_name")
        if name and (index is None or self.listed[index] != name):
            index = self.by_name.get(_bare(name))
        if index is None:
            raise Unusable(
                "the image is not in the annotations", f"{name or entry.get('image_id')!r:.80}"
            )
        return index

    def label(self, entry: Json) -> int | None:
        if "category_name" in entry:
            return self.labels_by_name.get(class_name(entry["category_name"]))
        if id_key(entry.get("category_id")) not in self.labels_by_id:
            raise Unusable(
                "category_id is not among the categories", f"{entry.get('category_id')!r:.60}"
            )
        return self.labels_by_id[id_key(entry.get("category_id"))]


def _bare(name: Any) -> str:
    return PurePosixPath(str(name).replace("\\", "/")).name


def _detection(entry: Json, record: Record, masked: bool) -> Annotation:
    score, size = as_number(entry.get("score")), (record["height"], record["width"])
    if not math.isfinite(score):
        raise Unusable("score must be a number", f"{entry.get('score')!r:.60}")
    if not masked:
        return {"bbox": clean_box(entry.get("bbox")), "score": score}
    mask, _ = clean_mask(entry.get("segmentation"), size)
    if mask is None:
        mask = mask_utils.frPyObjects({"size": list(size), "counts": [size[0] * size[1]]}, *size)
    rle = as_rle(mask, size)
    box = clean_box(entry.get("bbox") or mask_utils.toBbox(rle).tolist())
    return {"bbox": box, "score": score, "segmentation": rle}


def _require_pixel_boxes(path: Path, dataset: Dataset, detections: list[Detections]) -> None:
    """One odd box is the detector's own fault, but a whole file of them is another format."""
    boxes = np.array([item["bbox"] for items in detections for item in items]).reshape(-1, 4)
    sizes = np.array([(record["width"], record["height"]) for record in dataset.records])
    sizes = sizes.repeat([len(items) for items in detections], axis=0)
    fit_as_corners = (boxes[:, 2:] >= boxes[:, :2]).all() and (boxes[:, 2:] <= 1.05 * sizes).all()
    overflow = (boxes[:, :2] + boxes[:, 2:] > 1.1 * sizes).any(axis=1)
    if len(boxes) and (boxes.max() <= 1 or (fit_as_corners and overflow.mean() >= 0.25)):
        form = "fractions of the image" if boxes.max() <= 1 else "corners [x1, y1, x2, y2]"
        raise InputError(
            f"{path}: the boxes are {form}, but bbox must be [x, y, width, height] in pixels."
        )
