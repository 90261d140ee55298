"""Read the rows of a folder of class folders."""

from pathlib import Path
from typing import NamedTuple

from ....errors import InputError, capped
from ...findings import Findings
from ...media import is_folder, is_media_name, locate, visible_entries, visible_files
from ..source import SPLITS
from .labels import class_name
from .rows import Row

_PARTS_OF_AN_EXPORT = {
    "images",
    "image",
    "img",
    "imgs",
    "jpegimages",
    "image_2",
    "videos",
    "data",
    "masks",
    "mask",
    "labels",
    "annotations",
    "segmentationclass",
    "segmentationobject",
}


class ClassFolders(NamedTuple):
    rows: list[Row]
    classes: list[str]  # with the empty folders, so that a missing class moves no other's index
    ignored: list[str]


def read_class_folders(source: Path) -> ClassFolders:
    top, findings = str(source.resolve()), Findings(source)
    rows, ignored = [], []
    classes: set[str] = set()
    for entry in visible_entries(top):
        if not is_folder(entry):
            if is_media_name(entry.name):
                findings.error_at("not inside a class folder (expected FOLDER/CLASS/FILE)", 0, entry.name)
            continue
        label = class_name(entry.name)
        if label in classes:
            findings.error_at("two folders spell the same class name", 0, label)
        classes.add(label)
        for path in visible_files(entry.path, ancestors=(top,)):
            name = path.removeprefix(top).lstrip("/")
            if is_media_name(name):
                rows.append(Row(0, name, *locate(top, name), label))
            else:
                ignored.append(name)
    findings.require_sound()
    filled = sorted({row.label for row in rows})
    if len(filled) > 1 and {label.lower() for label in filled} <= SPLITS.keys():
        raise InputError(f"{source}: holds splits ({capped(filled)}), not classes: give one of them")
    if filled and {label.lower() for label in filled} <= _PARTS_OF_AN_EXPORT:
        raise InputError(
            f"{source}: holds {capped(sorted(classes))}, which are the parts of an export and not "
            "classes. It has no annotations in a supported format. Give its annotation file, "
            "or export it as COCO, YOLO or Pascal VOC."
        )
    return ClassFolders(rows, sorted(classes), ignored)
