"""YOLO's data.yaml, which names the classes and says where each split's images are."""

import os
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from ...errors import InputError, capped
from ...files import read_yaml
from ..inventory import FileKind, register_file_kind
from ..media import is_media_name, starts_like, visible_files
from .labelled.labels import MAX_CLASSES, whole_number
from .pairs import listed_paths
from .source import Source
from .splits import SPLITS

# A model's YAML has "nc" too, but no splits.
_KEY = r"""(?:^|[{,] *)["']?%s["']? *:"""
_EVIDENCE = rf"(?msi){_KEY % 'names'}|\A(?=.*{_KEY % 'nc'}).*{_KEY % 'train'}"
_DESCRIPTION = register_file_kind(
    FileKind("YOLO's data.yaml", (".yaml", ".yml"), starts_like(_EVIDENCE, 2**16))
)


class Description:
    """A data.yaml.

    Attributes:
        names: The classes in the order of their numbers. Empty if the file only counts them.
        count: The number of classes under ``nc``, or else 0.
        has_keypoints: Whether the boxes are followed by keypoints.
    """

    def __init__(self, path: Path) -> None:
        try:  # Every value stays text, so that a class named "no" or "01" keeps its name.
            settings = read_yaml(path, yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
        if not isinstance(settings, dict):
            raise InputError(f'{path} is not a YOLO data.yaml: it needs a list of "names".')
        self.path = path
        self.settings = {key.lower(): value for key, value in settings.items()}
        self.names = self._read_names()
        self.count = whole_number(str(self.settings.get("nc"))) or 0
        if self.count > MAX_CLASSES:
            raise InputError(f"{path} has more than the limit of {MAX_CLASSES:,} classes.")
        self.has_keypoints = "kpt_shape" in self.settings

    def find_places(self, source: Source) -> dict[str, list[Path]]:
        """Returns each split's folders, lists and images, and adds them to the source's inventory.

        A val or test split that does not exist is left out, since Roboflow lists both regardless.
        """
        listed = {
            SPLITS[key]: self._texts(key, value)
            for key, value in self.settings.items()
            if key in SPLITS and value not in ("", "null", "~", [])
        }
        folder = source.root or self.path.parent
        stated = str(self.settings.get("path", "")).replace("\\", "/")
        paths = {
            split: [Path(stated, text.replace("\\", "/")) for text in texts]
            for split, texts in listed.items()
        }
        places = {}
        for split, own in paths.items():
            found = [_locate(path, folder, paths.get("train", own)[0], stated) for path in own]
            # A missing image is reported with the other bad files.
            missing = [path for path in found if not path.exists() and not is_media_name(path.name)]
            if missing and (split == "train" or len(missing) < len(found)):
                raise InputError(
                    f"{self.path} lists {missing[0]}, which does not exist. "
                    "Give the dataset's folder with --root."
                )
            if not missing:
                places[split] = found
        self._walk(source, [place for own in places.values() for place in own])
        source.inventory.use([self.path])
        return places

    def _walk(self, source: Source, places: list[Path]) -> None:
        """Adds the folders that hold the places, where the user's own folder does not."""
        inventory = source.inventory
        for place in places:
            beside = place.is_relative_to(self.path.parent)
            inventory.add(self.path.parent if beside else _export_folder(place))
        names = {name.rpartition("/")[2] for name in inventory.files}
        for listing in (place for place in places if place.suffix.lower() == ".txt"):
            for image in listed_paths(listing):
                if image.name not in names and image.is_file():
                    inventory.add(_export_folder(image))

    def _read_names(self) -> list[str]:
        names = self.settings.get("names", [])
        if isinstance(names, dict):
            numbers = [str(number) for number in range(len(names))]
            if set(names) != set(numbers):
                raise InputError(f'{self.path}: the "names" must be numbered from 0, without gaps.')
            names = [names[number] for number in numbers]
        if isinstance(names, str) or "" in names:
            raise InputError(f'{self.path} is not a YOLO data.yaml: it needs a list of "names".')
        return self._texts("names", names)

    def _texts(self, key: str, value: Any) -> list[str]:
        values = value if isinstance(value, list) else [value]
        if not all(isinstance(own, str) for own in values):
            raise InputError(f'{self.path}: "{key}" must be a list of plain values.')
        return values


@lru_cache(1)
def description_of(source: Source) -> Description | None:
    """Returns the data.yaml that is given, or that a given folder holds."""
    if source.path.suffix.lower() in _DESCRIPTION.suffixes and source.path.is_file():
        return Description(source.path)
    found = source.inventory.of_kind(_DESCRIPTION)
    found = [path for path in found if path.parent == source.path] or found
    if len(found) > 1:
        raise InputError(
            f"{source.name} has several YOLO descriptions. Give one of them: {capped(found)}."
        )
    return Description(found[0]) if found else None


def _locate(path: Path, folder: Path, train: Path, stated: str) -> Path:
    """Returns where a listed place is: within ``folder`` if it can be, and else where it says."""
    former = _former_folder(train, folder)
    own_former = _former_folder(path, folder)
    if own_former is not None:
        rest = path.relative_to(own_former)
        # Another dataset's images/ is not this one's.
        if former is None or not train.relative_to(former).is_relative_to(rest):
            return folder / rest
    if former is not None and path.is_relative_to(former):
        return Path(os.path.normpath(folder / path.relative_to(former)))
    # Roboflow's paths start one folder too high.
    lower = str(path).replace(f"{stated}/../", f"{stated}/", 1)
    spellings = [Path(os.path.normpath(folder / own)) for own in (path, lower)]
    return next((place for place in spellings if place.exists()), spellings[0])


def _former_folder(path: Path, folder: Path) -> Path | None:
    """Returns the start of ``path`` that ``folder`` now stands in for, if it holds the rest.

    A copied dataset still names the folder that it was copied from, and that may exist too.
    """
    for start in range(len(path.parts)):
        rest = Path(*path.parts[start:])
        if rest.is_absolute() or ".." in rest.parts:
            continue
        place = folder / rest
        if place.is_file() or (
            place.is_dir() and any(map(is_media_name, visible_files(str(place))))
        ):
            return Path(*path.parts[:start])
    return None


def _export_folder(place: Path) -> Path:
    """Returns the folder that holds both the images at ``place`` and their labels."""
    for folder in (place, *place.parents):
        if folder.name.lower() == "images":
            return folder.parent
    return place if place.is_dir() else place.parent
