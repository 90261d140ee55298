"""Collects the images and objects of any detection format, and gives them the checks of a COCO file."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError, UnreadableFile
from ..dataset import Dataset
from ..findings import Findings
from ..image import MAX_PIXELS, shown_size
from ..records import Json, Record
from .coco.reader import parse_coco
from .labelled.labels import class_name, plainest
from .source import Source

_ELLIPSE_CORNERS = 48
UNLABELLED = "images that are not labelled: left out of training and scoring"


class Objects:
    def __init__(self, source: Source, classes: Sequence[str] = ()) -> None:
        """Without ``classes``, they are the objects' names in alphabetical order."""
        self.source, self.classes, self.findings = source, list(classes), Findings(source.name)
        self.images: list[Json] = []
        self.annotations: list[Json] = []
        self.skipped: list[tuple[str, str]] = []
        self.unlabelled: list[Path] = []

    def add_image(self, path: Path, width: Any = 0, height: Any = 0) -> tuple[int, int] | None:
        """Its width and height, which are read from the file unless given. None if that is unreadable."""
        measured = not width or not height
        if measured:
            try:
                width, height = shown_size(path)
            except UnreadableFile as error:
                self.skipped.append((path.name, error.reason))
                return None
        elif not 0 < float(width) * float(height) <= MAX_PIXELS:
            raise ValueError(
                f"its size of {width}x{height} is not between 1 and {MAX_PIXELS:,} pixels"
            )
        image = {"file_name": path, "width": width, "height": height, "measured": measured}
        self.images.append(image | {"id": len(self.images) + 1})
        return width, height

    def add_unlabelled(self, path: Path) -> None:
        """For an image of which nothing says whether it shows objects."""
        self.unlabelled.append(path)

    def add(
        self, name: Any, box: Sequence[float] | None = None, mask: Any = None, crowd: bool = False
    ) -> None:
        """To the last image. ``box`` has two opposite corners, and ``mask`` is in COCO's form."""
        if name is None or not str(name).strip():
            raise ValueError("an object has no class")
        item = {
            "image_id": len(self.images),
            "category_id": class_name(str(name)),
            "iscrowd": int(crowd),
            "segmentation": mask,
        }
        if box is not None:
            x, y, other_x, other_y = box
            item["bbox"] = [min(x, other_x), min(y, other_y), abs(other_x - x), abs(other_y - y)]
        self.annotations.append(item)

    @contextmanager
    def reading(self, path: Path, form: str) -> Iterator[None]:
        """Turns a field that is missing or of the wrong kind into a finding."""
        try:
            yield
        except InputError as error:
            self.findings.error(f"files that are not {form}", str(error))
        except (
            LookupError,
            TypeError,
            ValueError,
            ArithmeticError,
            AttributeError,
            SyntaxError,
        ) as error:
            self.findings.error(f"files that are not {form}", f"{path.name}: {error!r:.120}")

    def dataset(self) -> Dataset:
        labelled: set[Path] = set()
        for path in (image["file_name"] for image in self.images):
            if path in labelled:
                self.findings.error("images that are annotated twice", str(path))
            labelled.add(path)
        self.findings.require_sound()
        if not self.images and not self.skipped:
            raise InputError(f"{self.source.name} has no labelled images.")
        names = [*map(class_name, self.classes)] or sorted(
            {item["category_id"] for item in self.annotations}
        )
        spellings: dict[str, str] = {}
        for name in () if self.classes else names:  # These were typed for each object.
            if (usual := spellings.setdefault(plainest(name), name)) != name and len(name) > 1:
                raise InputError(
                    f"{self.source.name} has the classes {usual!r} and {name!r}. "
                    "Spell them alike, or rename one."
                )
        numbers = {name: number for number, name in enumerate(names, 1)}
        top = Path(
            os.path.commonpath(
                [image["file_name"].parent for image in self.images] or [self.source.path]
            )
        )
        content = {
            "images": [
                image | {"file_name": str(image["file_name"].relative_to(top))}
                for image in self.images
            ],
            "annotations": [
                item | {"category_id": numbers[item["category_id"]]} for item in self.annotations
            ],
            "categories": [{"id": number, "name": name} for number, name in enumerate(names, 1)],
        }
        dataset = parse_coco(content, self.source.path, top, self.source.classes)
        dataset.findings.notes.update(self.findings.notes)
        dataset.skipped += self.skipped
        for path in self.unlabelled:
            if path not in labelled:
                name = self.source.inventory.name_of(path)
                dataset.unlabelled.append(Record(file_name=str(path), name=name, annotations=[]))
                dataset.findings.note(UNLABELLED, name)
        return dataset


def ellipse(x: float, y: float, radius_x: float, radius_y: float, turn: float = 0) -> list[float]:
    """As a polygon. ``turn`` is in radians."""
    angles = np.linspace(0, 2 * math.pi, _ELLIPSE_CORNERS, endpoint=False)
    points = (radius_x * np.cos(angles) + 1j * radius_y * np.sin(angles)) * np.exp(1j * turn)
    return np.stack([x + points.real, y + points.imag], axis=1).ravel().tolist()


def first_file(folders: Sequence[Path], name: str) -> Path:
    """The file of this name in the first folder that has one. Another machine's folders are passed over."""
    name = name.replace("\\", "/")
    paths = [
        Path(os.path.normpath(folder / own))
        for own in (name, name.rpartition("/")[2])
        for folder in folders
    ]
    return next((path for path in paths if path.is_file()), paths[len(folders)])
