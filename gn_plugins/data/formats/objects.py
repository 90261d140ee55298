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
from ..image import shown_size
from ..records import Json
from .coco.reader import parse_coco
from .labelled.labels import class_name, plainest
from .source import Source

_ELLIPSE_CORNERS = 48


class Objects:
    def __init__(self, source: Source, classes: Sequence[str] = ()) -> None:
        """Without ``classes``, they are the objects' names in alphabetical order."""
        self.source, self.classes, self.findings = source, list(classes), Findings(source.name)
        self.images: list[Json] = []
        self.annotations: list[Json] = []
        self.skipped: list[tuple[str, str]] = []

    def add_image(self, path: Path, width: Any = 0, height: Any = 0) -> tuple[int, int] | None:
        """Its width and height, which are read from the file unless given. None if that is unreadable."""
        try:
            width, height = (width, height) if width and height else shown_size(path)
        except UnreadableFile as error:
            self.skipped.append((path.name, error.reason))
            return None
        self.images.append({"id": len(self.images) + 1, "file_name": path, "width": width, "height": height})
        return width, height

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
        except (KeyError, IndexError, TypeError, ValueError, AttributeError, SyntaxError) as error:
            self.findings.error(f"files that are not {form}", f"{path.name}: {error!r:.120}")

    def dataset(self) -> Dataset:
        self.findings.require_sound()
        if not self.images and not self.skipped:
            raise InputError(
                f"{self.source.name} has no images. If they are elsewhere, give that folder with --root."
            )
        names = [*map(class_name, self.classes)] or sorted({item["category_id"] for item in self.annotations})
        spellings: dict[str, str] = {}
        for name in () if self.classes else names:  # These were typed for each object.
            if (usual := spellings.setdefault(plainest(name), name)) != name and len(name) > 1:
                raise InputError(
                    f"{self.source.name} has the classes {usual!r} and {name!r}. "
                    "Spell them alike, or rename one."
                )
        numbers = {name: number for number, name in enumerate(names, 1)}
        top = Path(
            os.path.commonpath([image["file_name"].parent for image in self.images] or [self.source.path])
        )
        content = {
            "images": [
                image | {"file_name": str(image["file_name"].relative_to(top))} for image in self.images
            ],
            "annotations": [
                item | {"category_id": numbers[item["category_id"]]} for item in self.annotations
            ],
            "categories": [{"id": number, "name": name} for number, name in enumerate(names, 1)],
        }
        dataset = parse_coco(content, self.source.path, top, self.source.classes)
        dataset.findings.notes.update(self.findings.notes)
        dataset.skipped += self.skipped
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
        Path(os.path.normpath(folder / own)) for own in (name, name.rpartition("/")[2]) for folder in folders
    ]
    return next((path for path in paths if path.is_file()), paths[len(folders)])
