"""Collects the images and objects of any detection format, and checks them as a COCO file."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError, UnreadableFile
from ...files import Json
from ..dataset import Dataset
from ..media import forward_slashes, normalized
from ..records import Mask, Record
from .coco.objects import Unusable
from .coco.reader import image_record, with_objects
from .labelled.labels import near_duplicates, normalize_label
from .source import Source

_ELLIPSE_CORNERS = 48
UNLABELLED = "images that are not labelled: left out of training and scoring"


class ObjectCollector:
    """Takes each image and then its objects from a reader, and builds the dataset.

    Args:
        source: What is being read.
        classes: The format's own list. Without it, the objects' names in alphabetical order.
    """

    def __init__(self, source: Source, classes: Sequence[str] = ()) -> None:
        self.source = source
        self.classes = classes
        self.findings = source.findings
        # By their paths, which are also what the annotations give as "image_id".
        self.images: dict[str, Record] = {}
        self._last_image = ""
        self.annotations: list[Json] = []
        self.skipped: list[tuple[str, str]] = []
        # The images of which nothing says whether they show objects.
        self.unlabelled: list[Path] = []

    def add_image(self, path: Path, width: Any = 0, height: Any = 0) -> tuple[int, int] | None:
        """Returns the width and height, which are measured unless given, or None on failure."""
        file_name = str(path)
        try:
            record = image_record(file_name, path.name, len(self.images) + 1, width, height)
        except UnreadableFile as error:
            self.skipped.append((path.name, error.reason))
            return None
        if file_name in self.images:
            self.findings.error("images that are annotated twice", file_name)
        self.images[file_name] = record
        self._last_image = file_name
        return record["width"], record["height"]

    def add(
        self,
        name: object,
        box: Sequence[float] | None = None,
        mask: Mask | None = None,
        crowd: bool = False,
    ) -> None:
        """Adds an object to the last image. ``box`` is the x and y of two opposite corners."""
        if name is None or not str(name).strip():
            raise ValueError("an object has no class")
        item = {
            "image_id": self._last_image,
            "category_id": normalize_label(str(name)),
            "iscrowd": int(crowd),
            "segmentation": mask,
        }
        if box is not None:
            x1, y1, x2, y2 = box
            item["bbox"] = [min(x1, x2), min(y1, y2), abs(x2 - x1), abs(y2 - y1)]
        self.annotations.append(item)

    @contextmanager
    def reading(self, path: Path, form: str) -> Iterator[None]:
        """Turns a field that is missing or of the wrong kind into a finding."""
        try:
            yield
        except InputError as error:
            self.findings.error(f"files that are not {form}", str(error))
        except (
            Unusable,
            LookupError,
            TypeError,
            ValueError,
            ArithmeticError,
            AttributeError,
            SyntaxError,
        ) as error:
            self.findings.error(f"files that are not {form}", f"{path.name}: {error!r:.120}")

    def dataset(self) -> Dataset:
        """Returns what was collected. Call it once, at the end."""
        self.findings.require_sound()
        if not self.images and not self.skipped:
            raise InputError(f"{self.source.name} has no labelled images.")

        names = list(map(normalize_label, self.classes)) or self._names_in_use()
        categories = [{"id": number, "name": name} for number, name in enumerate(names, 1)]
        ids = {name: number for number, name in enumerate(names, 1)}
        for item in self.annotations:
            item["category_id"] = ids[item["category_id"]]
        paths = list(map(Path, self.images))
        root = os.path.commonpath([path.parent for path in paths] or [self.source.path])
        for path, record in zip(paths, self.images.values(), strict=True):
            record["name"] = str(path.relative_to(root))
        content = {"annotations": self.annotations, "categories": categories}
        dataset = with_objects(self.images, content, self.source)

        dataset.skipped += self.skipped
        for path in self.unlabelled:
            if str(path) not in self.images:
                name = self.source.inventory.name_of(path)
                dataset.unlabelled.append(Record(file_name=str(path), name=name, annotations=[]))
                dataset.findings.note(UNLABELLED, name)
        return dataset

    def _names_in_use(self) -> list[str]:
        """These were typed for each object, so two that are nearly alike are a mistake."""
        names = sorted({item["category_id"] for item in self.annotations})
        for name, usual in near_duplicates(names).items():
            raise InputError(
                f"{self.source.name} has the classes {usual!r} and {name!r}. "
                "Spell them alike, or rename one."
            )
        return names


def ellipse(x: float, y: float, radius_x: float, radius_y: float, turn: float = 0) -> list[float]:
    """Returns an ellipse as a polygon. ``turn`` is in radians."""
    angles = np.linspace(0, 2 * math.pi, _ELLIPSE_CORNERS, endpoint=False)
    points = (radius_x * np.cos(angles) + 1j * radius_y * np.sin(angles)) * np.exp(1j * turn)
    return np.stack([x + points.real, y + points.imag], axis=1).ravel().tolist()


def stated_image(source: Source, labels: Path, name: str | None) -> Path:
    """Returns the image that an annotation file names within it, for one that has no namesake."""
    top = source.path
    folders = source.root_or(labels.parent, top, top / "images", top / "JPEGImages")
    return first_file(folders, (name or labels.stem).strip())


def first_file(folders: Sequence[Path], name: str) -> Path:
    """Returns the file from the first folder that has it, if need be by its bare name."""
    name = forward_slashes(name)
    bare_name = name.rpartition("/")[2]  # The rest may be another machine's folders.
    for spelling in (name, bare_name):
        for folder in folders:
            path = normalized(folder / spelling)
            if path.is_file():
                return path
    return normalized(folders[0] / bare_name)
