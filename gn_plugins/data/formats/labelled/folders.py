"""Read the rows of a folder of class folders."""

import re
from pathlib import Path
from typing import NamedTuple

from ....errors import InputError, capped
from ...findings import Findings
from ...inventory import Inventory
from ...media import MEDIA_SUFFIXES, head_of, is_media_name, locate
from ..splits import SPLITS, split_named
from .labels import class_name
from .rows import Row

# No class is named like these.
_IMAGE_FOLDERS = {"images", "imgs", "jpegimages", "image_2"}
# One class may be named like these, but not all.
_OTHER_PARTS = {"image", "img", "videos", "data", "masks", "mask", "labels", "annotations"}
_MEDIA_NAME = re.compile(rf"\w(?:{'|'.join(map(re.escape, MEDIA_SUFFIXES))})\b", re.IGNORECASE)
# Beside this many other folders, one named "train" or "test" is a class.
_MANY_CLASSES = 4


class ClassFolders(NamedTuple):
    rows: list[Row]
    classes: list[str]  # with the empty folders, so that a missing class moves no other's index
    ignored: list[str]


def read_class_folders(source: Path, inventory: Inventory) -> ClassFolders:
    """Raises ``InputError`` if the folder holds annotations or splits, whose folders are no classes."""
    if inventory.annotations:
        names = [
            f"{inventory.name_of(path)} ({kind.name})"
            for path, kind in inventory.annotations.items()
        ]
        raise InputError(
            f"{source} holds annotations or lists of splits, so its folders are not taken for classes: "
            f"{capped(names)}. Give the one that you want, or move them out of the folder."
        )
    require_no_lists(inventory)
    top = str(source.resolve())
    findings = Findings(source)
    rows = []
    ignored = []
    for name in map(inventory.name_of, inventory.files):
        folder, _, rest = name.partition("/")
        if not is_media_name(name):
            ignored += [name] if rest else []
        elif rest:
            rows.append(Row(0, name, *locate(top, name), class_name(folder)))
        else:
            findings.error_at("not inside a class folder (expected FOLDER/CLASS/FILE)", 0, name)
    filled = {row.name.partition("/")[0] for row in rows}
    # A folder with only other files, such as a run's, is no class.
    unrelated = {
        name.partition("/")[0] for name in (*ignored, *map(inventory.name_of, inventory.outputs))
    } - filled
    folders = [inventory.name_of(path) for path in inventory.folders]
    classes: set[str] = set()
    for folder in folders:
        if "/" not in folder and folder not in unrelated:
            if class_name(folder) in classes:
                findings.error_at("two folders spell the same class name", 0, folder)
            classes.add(class_name(folder))
    findings.require_sound()
    _require_no_splits(
        source, inventory, [folder for folder in folders if folder.partition("/")[0] in filled]
    )
    _require_no_export(source, filled, folders)
    inventory.use(inventory.files)
    return ClassFolders(rows, sorted(classes), ignored)


def may_be_class(inventory: Inventory, folder: str) -> bool:
    """Whether a top folder with a split's name, such as "train", is built like the classes beside it."""
    depths: dict[str, int] = {}
    for name in map(inventory.name_of, filter(is_media_name, inventory.files)):
        top, depth = name.partition("/")[0], name.count("/")
        if depth:
            depths[top] = min(depths.get(top, depth), depth)
    own_depth = depths.pop(folder, 0)
    return own_depth in depths.values() and (own_depth == 1 or len(depths) >= _MANY_CLASSES)


def require_no_lists(inventory: Inventory) -> None:
    """Refuses a table of files beside the folders, since its labels may differ from their names."""
    filled = {
        inventory.name_of(name).partition("/")[0] for name in inventory.files if is_media_name(name)
    }
    for path in inventory.with_suffix({".csv", ".tsv", ".txt"}):
        if inventory.name_of(path).partition("/")[0] in filled or path.name == "log.txt":
            continue
        lines = head_of(path, 2**12).split("\n")
        if 2 * sum(bool(_MEDIA_NAME.search(line)) for line in lines) >= len(lines):
            raise InputError(
                f"{path} lists files, so the folders beside it may not be the classes. "
                "Give that list, or move it out of the folder."
            )


def _require_no_splits(source: Path, inventory: Inventory, folders: list[str]) -> None:
    # Digits are not passed over here, since test1/ and test2/ may be the frames of two videos.
    splits = [folder for folder in folders if folder.rpartition("/")[2].lower() in SPLITS]
    splits += [folder for folder in folders if "/" not in folder and split_named(folder)]
    splits = sorted(set(splits))
    if (
        len(splits) == 1
        and split_named(splits[0]) in ("train", "test")
        and may_be_class(inventory, splits[0])
    ):
        return
    if splits:
        raise InputError(
            f"{source}: holds splits ({capped(splits)}), not only classes. Give the folder of one split, "
            "or arrange the files as SPLIT/CLASS/FILE. If these are classes, rename them."
        )


def _require_no_export(source: Path, filled: set[str], folders: list[str]) -> None:
    names = {name.lower() for name in filled}
    paths = {folder.lower() for folder in folders}
    has_masks = any(
        f"{path.removesuffix('masks')}images" in paths for path in paths if path.endswith("/masks")
    )
    if "segmentationclass" in names:
        raise InputError(
            f"{source} is in an unsupported format: Pascal VOC's masks. For segmentation, name the "
            "folders images and masks, and list the classes in classes.txt."
        )
    if has_masks or names & _IMAGE_FOLDERS or (names and names <= _OTHER_PARTS):
        raise InputError(
            f"{source}: holds {capped(sorted(filled))}, which are the parts of an export and not "
            "classes. It has no annotations in a supported format. Give its annotation file, "
            "or export it as COCO, YOLO or Pascal VOC."
        )
