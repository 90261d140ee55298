"""The one way in for data: from a DATA argument to a Dataset."""

import gc
from collections.abc import Sequence
from pathlib import Path

from detectron2.data import DatasetCatalog

from ..errors import InputError, capped
from ..files import read_json
from .coco import parse_coco
from .dataset import Dataset
from .findings import Findings
from .labelled import read_labelled
from .registered import registered_as_coco
from .shapeset_stream import SHAPESET, shapeset_test_set
from .vector_table import is_vector_table, read_vector_table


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


def read_dataset(source: str, root: str = "", classes: Sequence[str] | None = None) -> Dataset:
    """Labels are matched to ``classes``, a model's own list, where it is given. No image is decoded."""
    source = locate(source)
    if source == SHAPESET:
        return _read_shapeset(classes)
    folder = Path(root).expanduser().absolute() if root else None
    if folder is not None and not folder.is_dir():
        raise InputError(f"--root {root} is not a folder.")
    # The collector would walk millions of new objects again and again, and none of them is garbage.
    collecting = gc.isenabled()
    gc.disable()
    try:
        if source in DatasetCatalog:
            content, path, images = registered_as_coco(source)
            return parse_coco(content, path, folder or images, classes)
        path = Path(source)
        if path.suffix.lower() == ".json":
            return parse_coco(read_json(path), path, folder, classes)
        if is_vector_table(path, folder):
            return read_vector_table(path, classes)
        return _read_labelled(path, folder, classes)
    finally:
        if collecting:
            gc.enable()


def _read_shapeset(classes: Sequence[str] | None) -> Dataset:
    dataset = shapeset_test_set()
    if classes is not None and list(classes) != dataset.classes:
        raise InputError(f"The model's classes ({capped(classes)}) are not the nine of {SHAPESET}.")
    return dataset


def _read_labelled(path: Path, root: Path | None, classes: Sequence[str] | None) -> Dataset:
    files = read_labelled(path, root)
    if classes is not None:
        files = files.with_classes(classes)
    records = [
        {"file_name": file_name, "name": name, "label": label}
        for file_name, name, label in zip(files.paths, files.names, files.labels, strict=True)
    ]
    dataset = Dataset(
        str(path), files.kind, records, files.classes, Findings(str(path)), numbered=files.numbered
    )
    for name in files.ignored:
        dataset.findings.note("files that are not images or videos by their extension: left out", name)
    dataset.set_aside(dict.fromkeys(files.missing, "no such file"))
    return dataset
