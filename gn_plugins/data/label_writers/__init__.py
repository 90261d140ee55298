"""Writes predictions as annotations for labelling tools. Each format marks them as made by a model."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ...files import staging
from ..dataset import Dataset
from ..records import Record
from .coco import write_coco_labels
from .labelme import write_labelme
from .voc import write_voc
from .yolo import write_yolo

# Each format's writer, and the folder in which its tools look for the images.
WRITERS: dict[str, tuple[Callable[[Dataset, Path], None], str]] = {
    "yolo": (write_yolo, "images"),
    "voc": (write_voc, "JPEGImages"),
    "labelme": (write_labelme, ""),
    "coco": (write_coco_labels, "images"),
}


def write_labels(dataset: Dataset, name: str, out: Path) -> None:
    """A whole dataset in ``out``, with copies of the images. A writer finds each copy's path in "name"."""
    write, images = WRITERS[name]
    with staging(out) as folder:
        (folder / images).mkdir(parents=True)
        records: list[Record] = []
        stems = {"classes"}  # YOLO has a classes.txt among its label files.
        for number, record in enumerate(dataset.records, 1):
            source = Path(record["file_name"])
            stem = source.stem.strip("# ") or "image"  # In a list of images, # starts a comment.
            while (
                stem.casefold() in stems
            ):  # Each has one label file, whatever its folder or extension.
                stem = f"{stem}_{number}"
            stems.add(stem.casefold())
            records.append({**record, "name": str(Path(images, stem + source.suffix))})
            shutil.copyfile(source, folder / records[-1]["name"])
        write(replace(dataset, records=records), folder)
