"""A COCO export given as its folder, with one JSON file or one for each split."""

import re
from collections import defaultdict
from pathlib import Path

from ...dataset import Dataset
from ...inventory import FileKind, register_file_kind
from ...media import ends_of, is_media_name
from ..source import Source, read_source, register_format
from ..splits import SPLITS, TRAINVAL, split_of_folders


def _is_coco(path: Path) -> bool:
    """Without parsing it, since it may be large. Its sections may come in any order."""
    text = ends_of(path)
    has_images = '"file_name"' in text or '"image_id"' in text
    has_categories = '"category_id"' in text or '"categories"' in text
    return text.lstrip().startswith("{") and has_images and has_categories


_COCO = register_file_kind(FileKind("COCO", (".json",), _is_coco))
_OTHER_TASKS = ("person_keypoints_", "panoptic_", "stuff_", "image_info_")


def _files(source: Source) -> dict[str, list[Path]]:
    """Returns each split's files. One that names no split is the train split's, if no other is."""
    inventory = source.inventory
    files = inventory.of_kind(_COCO)
    has_instances = any(path.name.startswith("instances_") for path in files)
    by_split = defaultdict(list)
    for path in files:
        if has_instances and path.name.startswith(_OTHER_TASKS):
            inventory.pass_over([path], "COCO's files for its other tasks: left out")
            continue
        words = re.findall(r"[a-z]+", path.stem.lower())
        split = next((SPLITS[word] for word in words if word in SPLITS), "")
        split = split or split_of_folders(inventory.name_of(path))
        by_split["" if split == TRAINVAL else split].append(path)
    if "" in by_split:
        by_split.setdefault("train", by_split.pop(""))
    return by_split


@register_format(lambda source: source.inventory.of_kind(_COCO), _files)
def read_coco_folder(source: Source) -> Dataset:
    inventory = source.inventory
    by_split = _files(source)
    file = source.require_one(by_split.pop(source.split), "COCO files")
    inventory.use([file])
    for split, others in by_split.items():
        images = [
            name
            for name in filter(is_media_name, inventory.files)
            if split_of_folders(inventory.name_of(name)) == split
        ]
        inventory.assign([*others, *images], split)
    dataset = read_source(Source(str(file), source.root, source.classes))
    inventory.use(record["labels_file"] for record in dataset.records if "labels_file" in record)
    return dataset
