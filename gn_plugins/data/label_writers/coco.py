"""COCO: one annotations.json, with polygons, which labelling tools can edit."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from pycocotools import mask as mask_utils

from ..dataset import Dataset
from ..formats.coco.objects import as_rle
from ..formats.coco.writer import write_coco
from ..outlines import outlines
from ..records import Annotation, Record
from .marks import MODEL_LABELLED


def write_coco_labels(dataset: Dataset, folder: Path) -> None:
    records: list[Record] = [
        {
            **record,
            "file_name": record["name"],
            "annotations": [_object(item, record) for item in record["annotations"]],
        }
        for record in dataset.records
    ]
    write_coco(
        replace(dataset, records=records),
        folder / "annotations.json",
        f"These labels are {MODEL_LABELLED}.",
    )


def _object(item: Annotation, record: Record) -> Annotation:
    size, (*_, width, height) = (record["height"], record["width"]), item["bbox"]
    entry = Annotation(
        category_id=item["category_id"],
        bbox=item["bbox"],
        score=item["score"],
        area=width * height,
        iscrowd=0,
    )
    if "segmentation" in item and (parts := outlines(item["segmentation"], size)):
        entry["segmentation"] = [part.ravel().tolist() for part in parts]
        corners = np.concatenate(parts)  # In COCO, an object's box is its mask's.
        entry["bbox"] = [*corners.min(axis=0).tolist(), *np.ptp(corners, axis=0).tolist()]
        entry["area"] = float(mask_utils.area(as_rle(item["segmentation"], size)))
    return entry
