"""The one way in for data: from a DATA argument to a Dataset."""

import gc
from collections.abc import Sequence
from pathlib import Path

from detectron2.data import DatasetCatalog

from ..errors import InputError
from .dataset import Dataset
from .formats import Source
from .formats.source import format_of, read_source
from .synthetic.stream import SHAPESET


def locate(source: str) -> str:
    """A registered name as it is; a path made absolute, so that it holds from any folder."""
    whole, split = _parted(source)
    if split:
        return f"{locate(whole)}#{split}"
    path = Path(source).expanduser()
    if source == SHAPESET and path.exists():
        raise InputError(
            f"{source} names both the built-in stream and {path.absolute()}. Write ./{source} for your own "
            "data, or run from another folder for the stream."
        )
    if source == SHAPESET or source in DatasetCatalog:
        return source
    if not source or not path.exists():
        raise InputError(f"There is no file, folder or registered dataset named {source!r}.")
    return str(path.absolute())


def read_dataset(name: str, root: str = "", classes: Sequence[str] | None = None) -> Dataset:
    """Labels are matched to ``classes``, a model's own list, where it is given. No image is decoded."""
    source = _source(name, root, classes)
    if source.root is not None and not source.root.is_dir():
        raise InputError(f"--root {root} is not a folder.")
    # The collector would walk millions of new objects again and again, and none of them is garbage.
    collecting = gc.isenabled()
    gc.disable()
    try:
        dataset = read_source(source)
        dataset.source = locate(name)
        source.inventory.account_for(dataset, whole=source.path.is_dir())
        return dataset
    finally:
        if collecting:
            gc.enable()


def other_splits(name: str, root: str = "") -> dict[str, str]:
    """The DATA argument of the val and the test split, for an export that has them beside a train split."""
    source = _source(name, root)
    # Recognising a JSON file would parse it, and none has splits.
    splits = (
        ()
        if source.split or source.path.suffix.lower() == ".json"
        else format_of(source).splits(source)
    )
    return {
        split: f"{source.name}#{split}"
        for split in ("val", "test")
        if split in splits and "train" in splits
    }


def _source(name: str, root: str, classes: Sequence[str] | None = None) -> Source:
    whole, split = _parted(name)
    name = locate(whole)
    if Path(name).is_absolute():
        name = str(_absolute(name))
    return Source(name, _absolute(root) if root else None, classes, split)


def _absolute(name: str) -> Path:
    """Without "..", so that the paths below it can be compared. Only the file system knows where it leads."""
    path = Path(name).expanduser().absolute()
    return path.resolve() if ".." in path.parts else path


def _parted(name: str) -> tuple[str, str]:
    """``data.yaml#val`` names a split, unless a file has that very name."""
    whole, _, split = name.rpartition("#")
    return (
        (whole, split)
        if whole and split in ("train", "val", "test") and not Path(name).expanduser().exists()
        else (name, "")
    )
