"""Images or videos with one label each, from class folders or from a list file."""

import re

from ....errors import InputError, capped
from ...dataset import Dataset
from ...inventory import Inventory
from ...media import MEDIA_SUFFIX_PATTERN, head_of, is_media_name, locate
from ..source import Source, register_format
from ..splits import SPLITS, split_named
from .labels import Row, labelled_dataset, normalize_label
from .list_file import read_list_file

# No class is named like these.
_IMAGE_FOLDERS = {"images", "imgs", "jpegimages", "image_2"}
# One class may be named like these, but not all.
_OTHER_PARTS = {"image", "img", "videos", "data", "masks", "mask", "labels", "annotations"}
_MEDIA_NAME = re.compile(rf"\w(?:{MEDIA_SUFFIX_PATTERN})\b", re.IGNORECASE)
# Beside this many other folders, one named "train" or "test" is a class.
_MANY_CLASSES = 4


@register_format(lambda _: True)
def read_labelled(source: Source) -> Dataset:
    """Reads a folder of class folders, or a list whose paths start from the root or its folder."""
    source.require_supported()
    if source.path.is_dir():
        return _read_class_folders(source)
    return read_list_file(source)


def _read_class_folders(source: Source) -> Dataset:
    inventory = source.inventory
    if inventory.annotations:
        names = [inventory.describe(path) for path in inventory.annotations]
        raise InputError(
            f"{source.name} holds annotations or lists of splits, so its folders are not taken for "
            f"classes: {capped(names)}. Give the one that you want, or move them out of the folder."
        )
    require_no_lists(inventory)

    root = str(source.path.resolve())
    findings = source.findings
    rows = []
    ignored = []
    for name in map(inventory.name_of, inventory.files):
        if "/" not in name:
            if is_media_name(name):
                findings.error_at("not inside a class folder (expected FOLDER/CLASS/FILE)", 0, name)
        elif is_media_name(name):
            rows.append(Row(0, name, *locate(root, name), _top_folder(name)))
        else:
            ignored.append(name)
            findings.note("files that are not images or videos by their extension: left out", name)

    # An empty folder is a class, so that a missing class moves no other's index. A folder with
    # only other files, such as a run's, is not.
    filled = {_top_folder(row.name) for row in rows}
    other_files = [*ignored, *map(inventory.name_of, inventory.outputs)]
    unrelated = set(map(_top_folder, other_files)) - filled
    folders = [inventory.name_of(path) for path in inventory.folders]
    classes = [
        normalize_label(name) for name in folders if "/" not in name and name not in unrelated
    ]
    findings.require_sound()

    _require_no_splits(source, [folder for folder in folders if _top_folder(folder) in filled])
    _require_no_export(source, filled, folders)
    if not rows:
        raise InputError(f"{source.name}: holds no class folders with images or videos")
    inventory.use(inventory.files)
    return labelled_dataset(source, rows, sorted(classes))


def may_be_class(inventory: Inventory, folder: str) -> bool:
    """Whether a top folder with a split's name, such as "train", is built like those beside it."""
    depths: dict[str, int] = {}
    for name in inventory.media_names():
        top = _top_folder(name)
        depth = name.count("/")
        if depth:
            depths[top] = min(depths.get(top, depth), depth)
    own_depth = depths.pop(folder, 0)
    return own_depth in depths.values() and (own_depth == 1 or len(depths) >= _MANY_CLASSES)


def require_no_lists(inventory: Inventory) -> None:
    """Refuses a table of files beside the folders, since its labels may differ from their names."""
    filled = set(map(_top_folder, inventory.media_names()))
    for path in inventory.with_suffix({".csv", ".tsv", ".txt"}):
        if _top_folder(inventory.name_of(path)) in filled or path.name == "log.txt":
            continue
        lines = head_of(path, 2**12).split("\n")
        naming_files = [line for line in lines if _MEDIA_NAME.search(line)]
        if 2 * len(naming_files) >= len(lines):
            raise InputError(
                f"{path} lists files, so the folders beside it may not be the classes. "
                "Give that list, or move it out of the folder."
            )


def _top_folder(name: str) -> str:
    return name.partition("/")[0]


def _require_no_splits(source: Source, folders: list[str]) -> None:
    splits = []
    for folder in sorted(folders):
        parent, _, name = folder.rpartition("/")
        # Further down, digits count: test1/ and test2/ may be the frames of two videos.
        if name.lower() in SPLITS or (not parent and split_named(name)):
            splits.append(folder)
    may_be_named_so = len(splits) == 1 and split_named(splits[0]) in ("train", "test")
    if may_be_named_so and may_be_class(source.inventory, splits[0]):
        return
    if splits:
        raise InputError(
            f"{source.name}: holds splits ({capped(splits)}), not only classes. Give the folder of "
            "one split, or arrange the files as SPLIT/CLASS/FILE. If these are classes, rename "
            "them."
        )


def _require_no_export(source: Source, filled: set[str], folders: list[str]) -> None:
    names = {name.lower() for name in filled}
    if "segmentationclass" in names:
        raise InputError(
            f"{source.name} is in an unsupported format: Pascal VOC's masks. For segmentation, "
            "name the folders images and masks, and list the classes in classes.txt."
        )
    paths = {folder.lower() for folder in folders}
    masks = [path for path in paths if path.endswith("/masks")]
    has_masks = any(f"{path.removesuffix('masks')}images" in paths for path in masks)
    if has_masks or names & _IMAGE_FOLDERS or (names and names <= _OTHER_PARTS):
        raise InputError(
            f"{source.name}: holds {capped(sorted(filled))}, which are the parts of an export and "
            "not classes. It has no annotations in a supported format. Give its annotation file, "
            "or export it as COCO, YOLO or Pascal VOC."
        )
