"""Reads COCO-format annotations into checked, cleaned records."""

import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from ....errors import InputError
from ....files import Json
from ...dataset import Dataset
from ...findings import Findings
from ...image import MAX_PIXELS, shown_size
from ...media import forward_slashes
from ...records import Record
from ..source import Source, register_format
from .objects import (
    OUTSIDE,
    Unusable,
    add_keypoints,
    clean_object,
    cvat_attributes,
    settle_cvat_crowds,
)

_RARE_SHARE = 0.001
# Labellers draw over the edge now and then. Corners taken for sizes would put most boxes outside.
_OVERHANGING_SHARE = 0.05
_SAMPLE = 50


@register_format(lambda source: source.is_json)
def read_coco(source: Source) -> Dataset:
    return parse_coco(source.json, source)


def parse_coco(content: Any, source: Source, masks: Path | None = None) -> Dataset:
    """Checks and cleans the contents of a COCO file.

    Args:
        content: The parsed file. Its annotations are consumed.
        source: The file, near which the images are looked for unless it has a root.
        masks: A folder whose files may have the images' names, but are not the images.

    Returns:
        The dataset, with its problems in its findings. Only a file of another shape raises.
    """
    if not isinstance(content, dict):
        raise InputError(
            f"{source.name} is not a COCO annotation file. "
            "Score a results file with eval --predictions."
        )
    images = _section(content, "images", source)
    paths = _locate_images(images, source, masks)
    return with_objects(_read_images(images, paths, source.findings), content, source)


def with_objects(records: dict[str, Record], content: Json, source: Source) -> Dataset:
    """Gives each ``image_record`` the objects of ``content`` whose "image_id" is its key."""
    annotations = _section(content, "annotations", source)
    categories = _section(content, "categories", source)
    findings = source.findings
    dataset = Dataset(source.name, "coco", list(records.values()), [], findings)
    labels = _read_categories(categories, annotations, source.classes, dataset)
    dataset.keypoints = _keypoint_names(categories)

    cvat_objects = []
    for position, raw in enumerate(annotations):
        # Letting go of each parsed annotation keeps the peak at one copy of a large file.
        annotations[position] = {}
        image_id = raw.get("image_id")
        category_id = raw.get("category_id")
        record = records.get(id_key(image_id))
        where = f"annotation {raw.get('id', f'number {position + 1}')}"
        if record is None:
            findings.error(
                "image_id is not among the images, or its image has a fault",
                f"{where}: {image_id!r:.60}",
            )
            continue
        where = f"{where} of {record['name']}"
        label = labels.get(id_key(category_id))
        if label is None:
            findings.error(
                "category_id is not among the categories", f"{where}: {category_id!r:.60}"
            )
            continue
        try:
            item = clean_object(raw, label, (record["height"], record["width"]), findings, where)
        except Unusable as problem:
            cause, detail = problem.args
            findings.error(cause, f"{where}: {detail}")
            continue
        if dataset.keypoints and raw.get("keypoints"):
            add_keypoints(raw["keypoints"], item, len(dataset.keypoints), findings, where)
        attributes = cvat_attributes(raw)
        if attributes:
            cvat_objects.append((attributes, item, where))
        record["annotations"].append(item)

    settle_cvat_crowds(cvat_objects, content.get("info"), findings)
    if 0 < len(findings.doubts.get(OUTSIDE, ())) <= _OVERHANGING_SHARE * len(annotations):
        overhanging = findings.doubts.pop(OUTSIDE)
        findings.notes["boxes that reach outside their image: clipped"] = overhanging
    findings.settle_doubts(_RARE_SHARE * len(annotations))
    if "annotations" not in content:  # As in COCO's test-dev.
        return replace(dataset, records=[], unlabelled=dataset.records)
    _check_whole_dataset(dataset)
    return dataset


def id_key(value: object) -> str:
    """Returns a parsed id in the form in which ids are compared: 7, 7.0 and "7" are one id."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value)


def class_name(value: object) -> str:
    """Returns a category's parsed name in the form in which names are compared, or "" for None."""
    if value is None:
        return ""
    return unicodedata.normalize("NFC", str(value)).strip()


def _section(content: Json, name: str, source: Source) -> list[Json]:
    section = content.get(name, [] if name == "annotations" else None)
    if not isinstance(section, list) or not all(isinstance(entry, dict) for entry in section):
        raise InputError(
            f'{source.name} is not a COCO annotation file: "{name}" must be a list of objects.'
        )
    return section


def _read_images(images: list[Json], paths: list[str], findings: Findings) -> dict[str, Record]:
    """Returns a record without annotations for each image, by its ``id_key``."""
    records: dict[str, Record] = {}
    for number, (image, path) in enumerate(zip(images, paths, strict=True), 1):
        key = id_key(image.get("id"))
        if image.get("id") is None or not image.get("file_name"):
            findings.error("an image needs an id and a file_name", f"image number {number}")
            continue
        name = str(image["file_name"])
        if key in records:
            findings.error(
                "two images have the same id", f"id {key}: {records[key]['name']} and {name}"
            )
            continue
        try:
            records[key] = image_record(
                path, name, image["id"], image.get("width"), image.get("height")
            )
        except (TypeError, ValueError, OverflowError) as error:
            findings.error("an image needs its width and height in pixels", f"{name}: {error}")
    return records


def image_record(path: str, name: str, image_id: Any, width: Any, height: Any) -> Record:
    """Returns a record without objects, of the stated size or else that of the file."""
    record = Record(file_name=path, name=name, image_id=image_id, annotations=[])
    if width and height:
        width = round(float(width))
        height = round(float(height))
        if min(height, width) < 1 or height * width > MAX_PIXELS:
            raise ValueError(f"{width}x{height}: not between 1 and {MAX_PIXELS:,} pixels")
    else:
        width, height = shown_size(path)
        record["measured"] = True
    return record | {"height": height, "width": width}


def _read_categories(
    categories: list[Json], annotations: list[Json], classes: Sequence[str] | None, dataset: Dataset
) -> dict[str, int]:
    """Fills in the dataset's classes, and returns the class index of each category id."""
    findings = dataset.findings
    used = {id_key(raw.get("category_id")) for raw in annotations}
    parents = {class_name(category.get("supercategory")) for category in categories}
    names_by_id: dict[str, str] = {}
    ids_by_name: Json = {}
    for category in sorted(categories, key=lambda raw: id_order(raw.get("id"))):
        name = class_name(category.get("name"))
        number = category.get("id")
        key = id_key(number)
        # Roboflow exports a parent of all the classes, and labelme a background.
        is_parent = name in parents and category.get("supercategory") == "none"
        if number is None or not name:
            findings.error("a category needs an id and a name", f"{category!r:.80}")
        elif key in names_by_id:
            if names_by_id[key] != name:  # VIA repeats its list of categories.
                findings.error("two categories have the same id", f"id {key}")
        elif key not in used and (is_parent or name == "_background_"):
            findings.note("unused parent or background categories: left out", name)
        elif name in ids_by_name:
            findings.error(
                "two categories have the same name", f"{name}: ids {ids_by_name[name]} and {number}"
            )
        else:
            ids_by_name[name] = number
        names_by_id[key] = name

    dataset.classes = list(ids_by_name if classes is None else classes)
    dataset.category_ids = [ids_by_name.get(name) for name in dataset.classes]
    index = {name: label for label, name in enumerate(dataset.classes)}
    for key, name in names_by_id.items():
        if classes is not None and name not in index and key in used:
            findings.error(
                "classes that the model does not have (classes are matched by name)", name
            )
    return {key: index.get(name, -1) for key, name in names_by_id.items()}


def _keypoint_names(categories: list[Json]) -> list[str]:
    """Empty unless all categories with keypoints have the same ones, since a model has one set."""
    distinct = set()
    for category in categories:
        names = category.get("keypoints")
        if names and isinstance(names, list):
            distinct.add(tuple(map(class_name, names)))
    if len(distinct) == 1:
        return list(distinct.pop())
    return []


def id_order(value: object) -> tuple[int, str]:
    """Returns the key by which parsed ids are sorted. Numbers sort as such, even saved as text."""
    key = id_key(value)
    if key.removeprefix("-").isdecimal() and len(key) < 40:
        return int(key), ""
    return 0, key


def _check_whole_dataset(dataset: Dataset) -> None:
    findings = dataset.findings
    objects = dataset.objects()
    if objects and all(max(item["bbox"]) <= 1 for item in objects):
        findings.error(
            "boxes are fractions of the image, but bbox must be in pixels", str(objects[0]["bbox"])
        )
    has_masks = dataset.has_masks()
    for record in dataset.records:
        if not record["annotations"]:
            findings.note("images without objects: taken as background", record["name"])
        for item in record["annotations"]:
            if has_masks and "segmentation" not in item:
                findings.note(
                    "objects without a mask: kept for boxes, left out of masks", record["name"]
                )


def _locate_images(images: list[Json], source: Source, masks: Path | None) -> list[str]:
    """Returns the absolute path of each image, in the folder with most of them if it is there."""
    listed = [forward_slashes(str(image.get("file_name"))) for image in images]
    spellings = [listed]
    # Label Studio and labelme converters keep the folders of the machine they ran on.
    if any("/" in name for name in listed):
        bare = [PurePosixPath(name).name for name in listed]
        if len(set(bare)) == len(set(listed)):
            spellings.append(bare)
    if any("%" in name for name in listed):  # Label Studio writes names as in a URL.
        spellings += [list(map(unquote, spelling)) for spelling in spellings]

    nearby = dict.fromkeys(_image_folders(source))
    folders = [folder for folder in nearby if folder != masks]

    def sample_in(spelling: list[str], folder: Path) -> list[str]:
        sample = spelling[:: max(len(spelling) // _SAMPLE, 1)]
        return [name for name in sample if (folder / name).is_file()]

    spelling, folder = max(product(spellings, folders), key=lambda pair: len(sample_in(*pair)))
    present = sample_in(spelling, folder)
    others = []
    for other in filter(Path.is_dir, folders):
        found = sample_in(spelling, other)
        # A folder with namesakes of these images holds another set, such as another split's.
        if set(found).isdisjoint(present):
            others.append(other)
        is_rival = present and found == present and folder != source.root
        if is_rival and (other / found[0]).read_bytes() != (folder / found[0]).read_bytes():
            raise InputError(
                f"{source.name}: both {folder} and {other} hold a different {found[0]}. "
                "Choose one with --root."
            )
    prefix = str(folder.absolute())
    return [_path_of(name, prefix, others) for name in spelling]


def _path_of(name: str, folder: str, others: Sequence[Path]) -> str:
    """An image that ``folder`` lacks may be in one of the others, but not in two."""
    path = os.path.join(folder, name)  # noqa: PTH118 - pathlib is ten times slower.
    if os.path.isfile(path):  # noqa: PTH113
        return path
    found = [other / name for other in others if (other / name).is_file()]
    return str(found[0].absolute()) if len(found) == 1 else path


def _image_folders(source: Source) -> list[Path]:
    split = re.sub(r"^(instances_)?(person_keypoints_)?(panoptic_)?", "", source.path.stem)
    usual = [split, f"images/{split}", f"{split}_images", "images"]
    top = source.root or source.path.absolute().parent
    folders = [top / name for name in ("", *usual, "data", "JPEGImages")]
    if source.root is None:
        folders += [top.parent / name for name in (*usual, "")]
    return folders
