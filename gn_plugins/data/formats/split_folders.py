"""A folder of folders named like train, val and test, each in any format."""

from pathlib import Path

from ..dataset import Dataset
from ..media import is_media_name
from .labelled.reader import may_be_class, require_no_lists
from .source import Source, read_source, register_format
from .splits import SPLITS, split_named


def _folders(source: Source) -> dict[str, Path]:
    """Empty if annotations or lists lie outside these folders, since they may define splits."""
    named = [path for path in source.entries if split_named(path.name) in SPLITS and path.is_dir()]
    splits = {split_named(path.name): path for path in named}
    if "train" not in splits or len(splits) < len(named):
        return {}
    if not any(map(is_media_name, source.inventory.below(splits["train"]).files)):
        return {}
    prefixes = tuple(f"{path}/" for path in named)
    annotations = source.inventory.annotations
    if not all(str(path).startswith(prefixes) for path in annotations):
        return {}
    if len(named) == 1 and not annotations and may_be_class(source.inventory, named[0].name):
        return {}
    return splits


@register_format(_folders, splits=_folders)
def read_split_folder(source: Source) -> Dataset:
    inventory = source.inventory
    folders = _folders(source)
    chosen = folders.pop(source.split)
    for split, folder in folders.items():
        inventory.assign(inventory.below(folder).files, split)
    if not inventory.annotations:
        require_no_lists(inventory)
    part = Source(str(chosen), source.root, source.classes)
    part.inventory = inventory.below(chosen)  # Saves a second walk.
    return read_source(part)
