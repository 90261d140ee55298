"""The one way in for data: from a DATA argument to a Dataset."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from detectron2.data import DatasetCatalog

from ..errors import InputError
from .dataset import Dataset
from .formats import Source
from .formats.source import read_source, splits_of
from .synthetic.stream import SHAPESET


def locate(source: str) -> str:
    """Returns a DATA argument that holds from any folder: a name, or else an absolute path.

    Raises:
        InputError: If there is no such data.
    """
    whole, split = _partition_split(source)
    if split:
        return f"{locate(whole)}#{split}"
    path = Path(source).expanduser()
    if source == SHAPESET and path.exists():
        raise InputError(
            f"{source} names both the built-in stream and {path.absolute()}. "
            f"Write ./{source} for your own data, or run from another folder for the stream."
        )
    if source == SHAPESET or source in DatasetCatalog:
        return source
    if not source or not path.exists():
        raise InputError(f"There is no file, folder or registered dataset named {source!r}.")
    return str(path.absolute())


@contextmanager
def collector_paused() -> Iterator[None]:
    """For making millions of objects, which the garbage collector would walk again and again."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


@collector_paused()
def read_dataset(
    name: str,
    root: str = "",
    classes: Sequence[str] | None = None,
    for_validation: bool = False,
    needs_labels: bool = True,
) -> Dataset:
    """Reads a dataset in any known format. No image is decoded.

    Args:
        name: A file, a folder or a registered dataset. ``EXPORT#test`` names one split.
        root: The folder of the images or videos, or "" if they are near the annotations.
        classes: A model's classes, to which the labels are then matched by name.
        for_validation: Whether an export stands for its val or test split, and not for train.
        needs_labels: Whether to refuse a list that has no labels.
    """
    whole, split = _partition_split(name)
    whole = locate(whole)
    if Path(whole).is_absolute():
        whole = str(_absolute(whole))
    folder = _absolute(root) if root else None
    source = Source(whole, folder, classes, split, needs_labels)
    if folder and not folder.is_dir():
        raise InputError(f"--root {root} is not a folder.")
    splits = splits_of(source)
    others = {}
    if not split and "train" in splits:
        others = {other: f"{whole}#{other}" for other in splits[1:]}
    if for_validation and others:
        source.split, name = next(iter(others.items()))
        others = {}
    dataset = read_source(source)
    source.inventory.account_for(dataset, whole=source.path.is_dir())
    dataset.source = locate(name)
    dataset.other_splits = others
    return dataset


def _absolute(name: str) -> Path:
    """Returns a path without "..", so that the paths below it can be compared."""
    path = Path(name).expanduser().absolute()
    if ".." in path.parts:  # Only the file system knows where it leads.
        return path.resolve()
    return path


def _partition_split(name: str) -> tuple[str, str]:
    """``data.yaml#val`` names a split, unless a file has that very name."""
    whole, _, split = name.rpartition("#")
    if whole and split in ("train", "val", "test") and not Path(name).expanduser().exists():
        return whole, split
    return name, ""
