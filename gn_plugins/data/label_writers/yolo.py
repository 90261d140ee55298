"""YOLO: data.yaml, classes.txt, and for each image a line for each box or polygon."""

from pathlib import Path

import numpy as np
import yaml

from ..dataset import Dataset
from ..outlines import outlines
from ..records import Annotation
from .marks import MODEL_LABELLED


def write_yolo(dataset: Dataset, folder: Path) -> None:
    # Ultralytics requires a validation split.
    content = {"train": "images", "val": "images", "names": dict(enumerate(dataset.classes))}
    description = yaml.safe_dump(content, allow_unicode=True)
    (folder / "data.yaml").write_text(
        f"# These labels are {MODEL_LABELLED}.\n{description}", encoding="utf-8"
    )
    (folder / "labels").mkdir()
    names = "".join(f"{name}\n" for name in dataset.classes)
    (folder / "labels" / "classes.txt").write_text(names, encoding="utf-8")  # For labelImg.
    for record in dataset.records:
        lines = [_line(item, record["width"], record["height"]) for item in record["annotations"]]
        (folder / "labels" / f"{Path(record['name']).stem}.txt").write_text("".join(lines))


def _line(item: Annotation, width: int, height: int) -> str:
    x, y, wide, high = item["bbox"]
    points = np.array([(x + wide / 2, y + high / 2), (wide, high)])
    if "segmentation" in item:
        corners = np.array([(x, y), (x + wide, y), (x + wide, y + high), (x, y + high)])
        first, *others = outlines(item["segmentation"], (height, width)) or [corners]
        # A line holds one polygon, so it goes to each further part and back along the same path.
        points = np.concatenate(
            [
                first,
                *(own for part in others for own in (first[:1], part, part[:1])),
                first[: bool(others)],
            ]
        )
    return (
        " ".join(
            [
                str(item["category_id"]),
                *(f"{value:.6f}" for value in (points / (width, height)).ravel()),
            ]
        )
        + "\n"
    )
