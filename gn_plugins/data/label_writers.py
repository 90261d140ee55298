"""Writes predictions as annotations for labelling tools, each marked as made by a model."""

import json
import math
import shutil
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import yaml
from pycocotools import mask as mask_utils

from ..files import staging
from .dataset import Dataset
from .formats.coco.objects import as_rle
from .formats.coco.writer import write_coco
from .outlines import outlines
from .records import Annotation, Record

MODEL_LABELLED = "model-labelled by gn-plugins, and not checked by a person"


def write_labels(dataset: Dataset, name: str, out: Path) -> None:
    """Writes a whole dataset, with copies of its images.

    Args:
        dataset: Its records have their size, and the detections as "annotations".
        name: The format, one of ``WRITERS``.
        out: The folder to make.
    """
    write, images = WRITERS[name]
    with staging(out) as folder:
        (folder / images).mkdir(parents=True)
        records: list[Record] = []
        stems = {"classes"}  # YOLO has a classes.txt among its label files.
        for number, record in enumerate(dataset.records, 1):
            source = Path(record["file_name"])
            stem = source.stem.strip("# ") or "image"  # In a list of images, # starts a comment.
            # Each image has one label file, whatever its folder or extension.
            while stem.casefold() in stems:
                stem = f"{stem}_{number}"
            stems.add(stem.casefold())
            copy = Path(images, stem + source.suffix)
            shutil.copyfile(source, folder / copy)
            records.append({**record, "file_name": str(copy)})
        write(replace(dataset, records=records), folder)


def _write_coco(dataset: Dataset, folder: Path) -> None:
    """One annotations.json, with polygons, which labelling tools can edit."""
    for record in dataset.records:
        record["annotations"] = [_coco_object(item, record) for item in record["annotations"]]
    write_coco(dataset, folder / "annotations.json", f"These labels are {MODEL_LABELLED}.")


def _coco_object(item: Annotation, record: Record) -> Annotation:
    entry = Annotation(
        category_id=item["category_id"],
        bbox=item["bbox"],
        score=item["score"],
        area=math.prod(item["bbox"][2:]),
        iscrowd=0,
    )
    parts = _polygons(item, record)
    if parts:
        entry["segmentation"] = [part.ravel().tolist() for part in parts]
        corners = np.concatenate(parts)  # In COCO, an object's box is its mask's.
        entry["bbox"] = [*corners.min(axis=0).tolist(), *np.ptp(corners, axis=0).tolist()]
        rle = as_rle(item["segmentation"], (record["height"], record["width"]))
        entry["area"] = float(mask_utils.area(rle))
    return entry


def _write_labelme(dataset: Dataset, folder: Path) -> None:
    """A JSON file of shapes beside each image. An object's polygons share a group id."""
    for record in dataset.records:
        shapes = []
        for number, item in enumerate(record["annotations"], 1):
            x, y, width, height = item["bbox"]
            parts = [part.tolist() for part in _polygons(item, record)]
            for points in parts or [[[x, y], [x + width, y + height]]]:
                shape = {
                    "label": dataset.classes[item["category_id"]],
                    "points": points,
                    "group_id": number if len(parts) > 1 else None,
                    "description": f"{MODEL_LABELLED}; score {item['score']:.2f}",
                    "shape_type": "polygon" if parts else "rectangle",
                    "flags": {},
                }
                shapes.append(shape)
        content = {
            "version": "5.0.0",
            "flags": {"model-labelled": True},
            "shapes": shapes,
            "imagePath": record["file_name"],
            "imageData": None,
            "imageHeight": record["height"],
            "imageWidth": record["width"],
        }
        path = (folder / record["file_name"]).with_suffix(".json")
        path.write_text(json.dumps(content, indent=1))


def _write_voc(dataset: Dataset, folder: Path) -> None:
    """An XML file of boxes for each image. Corners count from 1 and include both ends."""
    # CVAT finds the images through this list, and takes only classes that the label map names.
    stems = [Path(record["file_name"]).stem for record in dataset.records]
    _write_lines(folder / "ImageSets/Main/default.txt", stems)
    _write_lines(folder / "labelmap.txt", [f"{name}:::" for name in dataset.classes])
    for record in dataset.records:
        image = Path(record["file_name"])
        root = _element("annotation", folder=image.parent, filename=image.name)
        root.append(_element("source", annotation=MODEL_LABELLED))
        root.append(_element("size", width=record["width"], height=record["height"], depth=3))
        for item in record["annotations"]:
            x, y, width, height = item["bbox"]
            left = round(x) + 1
            top = round(y) + 1
            right = max(round(x + width), left)
            bottom = max(round(y + height), top)
            name = dataset.classes[item["category_id"]]
            entry = _element("object", name=name, pose="Unspecified", truncated=0, difficult=0)
            entry.append(_element("bndbox", xmin=left, ymin=top, xmax=right, ymax=bottom))
            root.append(entry)
        ElementTree.indent(root)
        text = ElementTree.tostring(root, "unicode")
        _write_lines(folder / f"Annotations/{image.stem}.xml", [text])


def _element(tag: str, **texts: object) -> ElementTree.Element:
    element = ElementTree.Element(tag)
    for name, value in texts.items():
        ElementTree.SubElement(element, name).text = str(value)
    return element


def _write_yolo(dataset: Dataset, folder: Path) -> None:
    """data.yaml, classes.txt, and for each image a line for each box or polygon."""
    # Ultralytics requires a validation split.
    content = {"train": "images", "val": "images", "names": dict(enumerate(dataset.classes))}
    description = yaml.safe_dump(content, allow_unicode=True)
    (folder / "data.yaml").write_text(
        f"# These labels are {MODEL_LABELLED}.\n{description}", encoding="utf-8"
    )
    _write_lines(folder / "labels/classes.txt", dataset.classes)  # For labelImg.
    for record in dataset.records:
        lines = [_yolo_line(item, record) for item in record["annotations"]]
        _write_lines(folder / f"labels/{Path(record['file_name']).stem}.txt", lines)


def _yolo_line(item: Annotation, record: Record) -> str:
    x, y, width, height = item["bbox"]
    points = [(x + width / 2, y + height / 2), (width, height)]
    if "segmentation" in item:
        box = [(x, y), (x + width, y), (x + width, y + height), (x, y + height)]
        points, *others = [part.tolist() for part in _polygons(item, record)] or [box]
        # A line holds one polygon, so it goes to each further part and back along the same path.
        start = points[0]
        for part in others:
            points += [start, *part, part[0]]
    fractions = np.divide(points, (record["width"], record["height"]))
    return " ".join([str(item["category_id"]), *(f"{value:.6f}" for value in fractions.flat)])


def _polygons(item: Annotation, record: Record) -> list[np.ndarray]:
    if "segmentation" not in item:
        return []
    return outlines(item["segmentation"], (record["height"], record["width"]))


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


# Each format's writer, and the folder in which its tools look for the images. A writer gets its
# own records, whose "file_name" starts from the folder that it writes to.
WRITERS = {
    "yolo": (_write_yolo, "images"),
    "voc": (_write_voc, "JPEGImages"),
    "labelme": (_write_labelme, ""),
    "coco": (_write_coco, "images"),
}
