"""The one way in for data: from a DATA argument to a Dataset."""

import gc
from collections.abc import Sequence
from pathlib import Path

from detectron2.data import DatasetCatalog

from ..errors import InputError
from .dataset import Dataset
from .formats import FORMATS, Source
from .synthetic.stream import SHAPESET


def locate(source: str) -> str:
    """A registered name as it is; a path made absolute, so that it holds from any folder."""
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
    source = Source(locate(name), Path(root).expanduser().absolute() if root else None, classes)
    if source.root is not None and not source.root.is_dir():
        raise InputError(f"--root {root} is not a folder.")
    # The collector would walk millions of new objects again and again, and none of them is garbage.
    collecting = gc.isenabled()
    gc.disable()
    try:
        return next(read for recognises, read in FORMATS if recognises(source))(source)
    finally:
        if collecting:
            gc.enable()
