"""Reads COCO-format annotations into checked, cleaned records."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ....errors import InputError, UnreadableFile
from ...dataset import Dataset
from ...findings import Findings
from ...image import MAX_PIXELS, shown_size
from ...records import Json, Record
from ..source import Source, register_format
from .cvat import CvatMasks
from .layout import locate_images
from .objects import OUTSIDE, Unusable, add_keypoints, clean_object

_RARE_SHARE = 0.001
# Labellers draw over the edge now and then. Corners taken for sizes would put most boxes outside.
_OVERHANGING_SHARE = 0.05


@register_format(lambda source: source.path.suffix.lower() == ".json" and source.path.is_file())
def read_coco(source: Source) -> Dataset:
    return parse_coco(source.json, source.path, source.root, source.classes)


def parse_coco(
    content: Any,
    path: Path,
    root: Path | None,
    classes: Sequence[str] | None = None,
    masks: Path | None = None,
) -> Dataset:
    """``classes`` is a model's own list, which the file's categories are matched to by name.

    Problems are collected in the dataset's findings; only a file of another shape raises.
    """
    sections = [_section(content, name, path) for name in ("images", "annotations", "categories")]
    images, annotations, categories = sections
    findings = Findings(str(path))
    records = _read_images(images, partial(locate_images, path, root, masks=masks), findings)
    dataset = Dataset(str(path), "coco", [], [], findings)
    labels = _read_categories(categories, annotations, classes, dataset)

    dataset.keypoints = _keypoint_names(categories)
    cvat_masks = CvatMasks(content.get("info"), findings)
    known_images = {id_key(image.get("id")) for image in images}
    for position in range(len(annotations)):
        # Letting go of each parsed annotation keeps the peak at one copy of a large file.
        raw, annotations[position] = annotations[position], {}
        record = records.get(id_key(raw.get("image_id")))
        where = f"annotation {raw.get('id', f'number {position + 1}')}"
        if record is None:
            if id_key(raw.get("image_id")) not in known_images:
                findings.error(
                    "image_id is not among the images", f"{where}: {raw.get('image_id')!r:.60}"
                )
            continue
        where = f"{where} of {record['name']}"
        category = id_key(raw.get("category_id"))
        if category not in labels:
            findings.error(
                "category_id is not among the categories",
                f"{where}: {raw.get('category_id')!r:.60}",
            )
            continue
        try:
            size = (record["height"], record["width"])
            record["annotations"].append(clean_object(raw, labels[category], size, findings, where))
            if dataset.keypoints and raw.get("keypoints"):
                add_keypoints(
                    raw["keypoints"],
                    record["annotations"][-1],
                    len(dataset.keypoints),
                    findings,
                    where,
                )
            cvat_masks.add(raw, record["annotations"][-1], where)
        except Unusable as problem:
            findings.error(problem.args[0], f"{where}: {problem.args[1]}")

    cvat_masks.settle()
    if 0 < len(findings.doubts.get(OUTSIDE, ())) <= _OVERHANGING_SHARE * len(annotations):
        findings.notes["boxes that reach outside their image: clipped"] = findings.doubts.pop(
            OUTSIDE
        )
    findings.settle_doubts(_RARE_SHARE * len(annotations))
    dataset.records = list(records.values())
    _survey(dataset)
    return dataset


def id_key(value: Any) -> str:
    """Ids as they are compared: 7, 7.0 and "7" are one id."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def class_name(value: Any) -> str:
    return unicodedata.normalize("NFC", "" if value is None else str(value)).strip()


def _section(content: Any, name: str, path: Path) -> list[Json]:
    if not isinstance(content, dict):
        raise InputError(
            f"{path} is not a COCO annotation file. Score a results file with eval --predictions."
        )
    section = content.get(name, [] if name == "annotations" else None)
    if not isinstance(section, list) or not all(isinstance(entry, dict) for entry in section):
        raise InputError(
            f'{path} is not a COCO annotation file: it needs a list of objects under "{name}".'
        )
    return section


def _read_images(
    images: list[Json], locate: Callable[[list[str]], list[str]], findings: Findings
) -> dict[str, Record]:
    records: dict[str, Record] = {}
    names = [str(image.get("file_name") or "") for image in images]
    for position, file_name in enumerate(locate(names)):
        image, name = images[position], names[position]
        key = id_key(image.get("id"))
        if image.get("id") is None or not name:
            findings.error("an image needs an id and a file_name", f"image number {position + 1}")
        elif key in records:
            findings.error(
                "two images have the same id", f"id {key}: {records[key]['name']} and {name}"
            )
        else:
            try:
                height, width = _size(image, file_name)
            except (TypeError, ValueError, OverflowError) as error:
                findings.error("an image needs its width and height in pixels", f"{name}: {error}")
                continue
            records[key] = Record(
                file_name=file_name,
                name=name,
                image_id=image["id"],
                annotations=[],
                height=height,
                width=width,
            )
            if image.get("measured") or not image.get("width"):
                records[key]["measured"] = True
    return records


def _size(image: Json, file_name: str) -> tuple[int, int]:
    if not image.get("height") or not image.get("width"):
        width, height = shown_size(file_name)
        return height, width
    height, width = round(float(image["height"])), round(float(image["width"]))
    if min(height, width) < 1 or height * width > MAX_PIXELS:
        raise UnreadableFile(f"{width}x{height}", f"not between 1 and {MAX_PIXELS:,} pixels")
    return height, width


def _read_categories(
    categories: list[Json], annotations: list[Json], classes: Sequence[str] | None, dataset: Dataset
) -> dict[str, int]:
    """Fills in the dataset's classes, and returns the class index of each category id."""
    findings = dataset.findings
    used = {id_key(raw.get("category_id")) for raw in annotations}
    parents = {class_name(category.get("supercategory")) for category in categories}
    # VIA repeats its list of categories.
    categories = list(
        {(id_key(c.get("id")), class_name(c.get("name"))): c for c in categories}.values()
    )
    ids_by_name: dict[str, Any] = {}
    for key, count in Counter(id_key(category.get("id")) for category in categories).items():
        if count > 1:
            findings.error("two categories have the same id", f"id {key}")
    for category in sorted(categories, key=lambda category: id_order(category.get("id"))):
        name, number = class_name(category.get("name")), category.get("id")
        if number is None or not name:
            findings.error("a category needs an id and a name", f"{category!r:.80}")
        elif id_key(number) not in used and _is_placeholder(category, name, parents):
            findings.note("unused parent or background categories: left out", name)
        elif name in ids_by_name:
            findings.error(
                "two categories have the same name", f"{name}: ids {ids_by_name[name]} and {number}"
            )
        else:
            ids_by_name[name] = number

    dataset.classes = list(ids_by_name if classes is None else classes)
    dataset.category_ids = [ids_by_name.get(name) for name in dataset.classes]
    index = {name: label for label, name in enumerate(dataset.classes)}
    for name, number in ids_by_name.items():
        if name not in index and id_key(number) in used:
            findings.error(
                "classes that the model does not have (classes are matched by name)", name
            )
    return {id_key(number): index.get(name, -1) for name, number in ids_by_name.items()}


def _keypoint_names(categories: list[Json]) -> list[str]:
    """None unless every category that has keypoints has the same ones, since a model has one set."""
    lists = {
        tuple(map(class_name, own))
        for c in categories
        if (own := c.get("keypoints")) and isinstance(own, list)
    }
    return list(lists.pop()) if len(lists) == 1 else []


def _is_placeholder(category: Json, name: str, parents: set[str]) -> bool:
    """Roboflow exports a parent of all the classes, and labelme a background."""
    return name == "_background_" or (name in parents and category.get("supercategory") == "none")


def id_order(value: Any) -> tuple[int, str]:
    """Numbers sort as numbers, even when saved as text."""
    key = id_key(value)
    return (int(key), "") if key.removeprefix("-").isdecimal() and len(key) < 40 else (0, key)


def _survey(dataset: Dataset) -> None:
    findings, objects = dataset.findings, dataset.objects()
    if objects and all(max(item["bbox"]) <= 1 for item in objects):
        findings.error(
            "boxes are fractions of the image, but bbox must be in pixels", f"{objects[0]['bbox']}"
        )
    masked = dataset.has_masks()
    for record in dataset.records:
        if not record["annotations"]:
            findings.note("images without objects: taken as background", record["name"])
        for item in record["annotations"] if masked else ():
            if "segmentation" not in item:
                findings.note(
                    "objects without a mask: kept for boxes, left out of masks", record["name"]
                )
