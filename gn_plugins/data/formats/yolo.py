"""YOLO: a text file for each image, with a line for each box or polygon in fractions of the image.

A data.yaml may name the classes, and say where each split's images are.
"""

from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from ...errors import InputError, capped
from ...files import read_yaml
from ..dataset import Dataset
from ..inventory import FileKind, Inventory, register_file_kind
from ..media import (
    IMAGE_SUFFIXES,
    forward_slashes,
    is_media_name,
    normalized,
    starts_like,
)
from .labelled.labels import MAX_CLASSES, numerals, whole_number
from .objects import ObjectCollector
from .pairs import (
    FileIndex,
    Splits,
    annotation_files,
    images_of,
    listed_paths,
    split_pairs,
    take_split,
)
from .source import Source, register_format, stripped_lines, text_lines
from .splits import SPLITS, split_named

# A model's YAML has "nc" too, but no splits.
_KEY = r"""(?:^|[{,] *)["']?%s["']? *:"""
_EVIDENCE = rf"(?msi){_KEY % 'names'}|\A(?=.*{_KEY % 'nc'}).*{_KEY % 'train'}"
_DESCRIPTION = register_file_kind(
    FileKind("YOLO's data.yaml", (".yaml", ".yml"), starts_like(_EVIDENCE, 2**16))
)


# Beside one of these, Darknet's files with other names, such as coco.names, do not count.
_NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
# Exporters round, and let a box reach a little over the edge.
_MAX_COORDINATE = 1.5
_LINE_FORM = (
    "a line must be a class and then a box or a polygon, in fractions of the image "
    "(keypoints need a data.yaml that states their kpt_shape)"
)
_LABELS = register_file_kind(
    FileKind(
        "YOLO labels", (".txt",), starts_like(r"(?m)\A\s*\d[\d.e+]*(?:[ \t]+[-+\d.,eE]+){4,}\s*$")
    )
)


class _Description:
    """A data.yaml.

    Attributes:
        names: The classes in the order of their numbers. Empty if the file only counts them.
        count: The number of classes under ``nc``, or else 0.
        settings: Its values as text, by their keys in lower case.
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

    def find_places(self, source: Source) -> dict[str, list[Path]]:
        """Returns each split's folders, lists and images, and adds them to the source's inventory.

        A val or test split that does not exist is left out, since Roboflow lists both regardless.
        """
        folder = source.root or self.path.parent
        stated = forward_slashes(str(self.settings.get("path", "")))
        paths = {}
        for key, value in self.settings.items():
            if key in SPLITS and value not in ("", "null", "~", []):
                texts = self._texts(key, value)
                paths[SPLITS[key]] = [Path(stated, forward_slashes(text)) for text in texts]
        places = {}
        for split, listed in paths.items():
            train = paths.get("train", listed)[0]
            found = [_locate_place(path, folder, train, stated) for path in listed]
            # A missing image is reported with the other bad files.
            missing = [path for path in found if not path.exists() and not is_media_name(path.name)]
            if missing and (split == "train" or len(missing) < len(found)):
                raise InputError(
                    f"{self.path} lists {missing[0]}, which does not exist. "
                    "Give the dataset's folder with --root."
                )
            if not missing:
                places[split] = found
        self._walk(source.inventory, list(chain(*places.values())))
        source.inventory.use([self.path])
        return places

    def _walk(self, inventory: Inventory, places: list[Path]) -> None:
        """Adds the folders that hold the places, where the user's own folder does not."""
        for place in places:
            if place.is_relative_to(self.path.parent):
                inventory.add(self.path.parent)
            else:
                inventory.add(_export_folder(place))
        lists = [place for place in places if place.suffix.lower() == ".txt"]
        listed = set(chain(*map(listed_paths, lists)))
        if not listed:
            return
        # A copied dataset's lists still name the originals. An image that is listed itself is
        # no copy of another.
        images = set(inventory.with_suffix(IMAGE_SUFFIXES))
        copies = FileIndex(images - listed, inventory)
        for image in sorted(listed - images):
            copy = copies.find(image)
            if (copy is None or copy.name != image.name) and image.is_file():
                inventory.add(_export_folder(image))

    def _read_names(self) -> list[str]:
        names = self.settings.get("names", [])
        if isinstance(names, dict):
            names = [names.get(number, "") for number in numerals(len(names))]
        if isinstance(names, str) or "" in names:
            raise InputError(
                f'{self.path}: "names" must be a list, or numbered from 0, and without gaps.'
            )
        return self._texts("names", names)

    def _texts(self, key: str, value: Any) -> list[str]:
        values = value if isinstance(value, list) else [value]
        if not all(isinstance(item, str) for item in values):
            raise InputError(f'{self.path}: "{key}" must be a list of plain values.')
        return values


@lru_cache(1)
def _find_description(source: Source) -> _Description | None:
    """Returns the data.yaml that is given, or that a given folder holds."""
    if source.path.suffix.lower() in _DESCRIPTION.suffixes and source.path.is_file():
        return _Description(source.path)
    found = source.inventory.of_kind(_DESCRIPTION)
    found = [path for path in found if path.parent == source.path] or found
    if found:
        return _Description(source.require_one(found, "YOLO descriptions"))
    return None


def _locate_place(path: Path, folder: Path, train: Path, stated: str) -> Path:
    """Returns where a listed place is: within ``folder`` if it can be, and else where it says."""
    former = _former_folder(train, folder)
    own_former = _former_folder(path, folder)
    if own_former is not None:
        rest = path.relative_to(own_former)
        # Another dataset's images/ is not this one's.
        if former is None or not train.relative_to(former).is_relative_to(rest):
            return folder / rest
    if former is not None and path.is_relative_to(former):
        return normalized(folder / path.relative_to(former))
    # Roboflow's paths start one folder too high.
    place = normalized(folder / path)
    lower = normalized(folder / str(path).replace(f"{stated}/../", f"{stated}/", 1))
    if lower.exists() and not place.exists():
        return lower
    return place


def _former_folder(path: Path, folder: Path) -> Path | None:
    """Returns the start of ``path`` that ``folder`` now stands in for, if it holds the rest.

    A copied dataset still names the folder that it was copied from, and that may exist too.
    """
    for start in range(len(path.parts)):
        rest = Path(*path.parts[start:])
        if rest.is_absolute() or ".." in rest.parts:
            continue
        place = folder / rest
        if place.is_file() or any(Inventory(place).media_names()):
            return Path(*path.parts[:start])
    return None


def _export_folder(place: Path) -> Path:
    """Returns the folder that holds both the images at ``place`` and their labels."""
    for folder in (place, *place.parents):
        if folder.name.lower() == "images":
            return folder.parent
    if place.is_dir():
        return place
    return place.parent


def _recognises(source: Source) -> bool:
    if _find_description(source) or source.inventory.of_kind(_LABELS):
        return True
    # Labels that are all malformed must still get this format's message.
    names = {path.name.lower() for path in source.entries}
    return bool(names.intersection(_NAME_FILES) and _named_after(images_of(source), source))


def _named_after(images: Sequence[Path], source: Source) -> list[Path]:
    stems = {image.stem for image in images}
    return [path for path in source.inventory.with_suffix({".txt"}) if path.stem in stems]


@lru_cache(1)
def _splits(source: Source) -> Splits:
    description = _find_description(source)
    places = description.find_places(source) if description else {}
    images = images_of(source)
    labels = annotation_files(source.inventory, images, _LABELS)
    if not labels:
        source.require_supported()
        labels = _named_after(images, source)
    labels = [path for path in labels if path.name.lower() not in _NAME_FILES]
    return split_pairs(source.inventory, images, labels, places)


@register_format(_recognises, _splits)
def read_yolo(source: Source) -> Dataset:
    description = _find_description(source)
    splits = _splits(source)
    pairs = take_split(source, splits)
    if not any(pair.image and pair.labels for pair in pairs):
        raise InputError(
            f"{source.name} has no YOLO label file with an image of the same name. "
            "If the images are elsewhere, give that folder with --root."
        )
    all_labels = [pair.labels for pair in chain(*splits.values()) if pair.labels]
    names = _class_names(source, description, all_labels)
    objects = ObjectCollector(source, _merge_names(names.values()))
    has_keypoints = description is not None and "kpt_shape" in description.settings
    for pair in pairs:
        if pair.image is None:
            name = source.inventory.name_of(pair.files[0])
            objects.skipped.append((name, "no image has the name of this label file"))
        elif pair.labels is None and not pair.listed:
            objects.unlabelled.append(pair.image)
        else:
            size = objects.add_image(pair.image)
            if size and pair.labels:
                _add_objects(objects, pair.labels, names[pair.labels.parent], size, has_keypoints)
    if _polygons_are_poses(objects):
        raise InputError(
            f"The labels of {source.name} seem to be boxes with keypoints, and not polygons. To "
            "read the boxes, give a data.yaml that states their kpt_shape."
        )
    return objects.dataset()


def _class_names(
    source: Source, description: _Description | None, labels: Sequence[Path]
) -> dict[Path, Sequence[str]]:
    """Returns the names for each folder of labels, since labelImg numbers each folder's own."""
    folders = dict.fromkeys(path.parent for path in labels)
    if description and description.names:
        return dict.fromkeys(folders, description.names)
    listings = _find_listings(source)
    read_names = cache(lambda listing: tuple(_read_names(listing, labels)))
    names: dict[Path, Sequence[str]] = {}
    for folder in folders:
        nearest = [listings[parent] for parent in (folder, *folder.parents) if parent in listings]
        # Listings elsewhere will do if they all agree.
        candidates = list(chain(*(nearest[:1] or listings.values())))
        choices = set(map(read_names, candidates))
        if len(choices) == 1:
            names[folder] = choices.pop()
        elif description and description.count:
            names[folder] = numerals(description.count)
        elif choices:
            raise InputError(
                f"The classes of {folder} could be those in any of {capped(candidates)}. "
                "Keep only the right one."
            )
        else:
            raise InputError(
                f"{folder} is in YOLO's format, but does not name its classes. Give its data.yaml, "
                "or add a classes.txt with one name on each line."
            )
    return names


def _find_listings(source: Source) -> dict[Path, list[Path]]:
    """Returns the lists of class names in each folder that has any."""
    above = source.path.parent  # One split of an export may be given alone.
    usual = [above / name for name in _NAME_FILES if (above / name).is_file()]
    for name in source.inventory.files:
        if name.rpartition("/")[2].lower() in _NAME_FILES:
            usual.append(Path(name))
    others = source.inventory.with_suffix({".names"})
    if split_named(source.path.name):
        others += above.glob("[!.]*.names")
    taken = {path.parent for path in usual}
    listings: dict[Path, list[Path]] = {}
    for path in usual + [other for other in others if other.parent not in taken]:
        listings.setdefault(path.parent, []).append(path)
    return listings


def _read_names(listing: Path, labels: Sequence[Path]) -> list[str]:
    """Tools differ on whether a blank line takes a number, so the numbers in use must show it."""
    lines = stripped_lines(listing)
    names = [line for line in lines if line]
    if names == lines:
        return names
    used: set[str] = set()
    for path in labels:
        used.update(line.split()[0].partition(".")[0] for _, line in text_lines(path))
    readings: dict[tuple[str, ...], list[str]] = {}
    for reading in (names, lines):
        by_number = {str(number): name for number, name in enumerate(reading) if name}
        if used <= by_number.keys():
            readings.setdefault(tuple(by_number[number] for number in used), reading)
    if len(readings) != 1:
        raise InputError(
            f"{listing}: line {lines.index('') + 1} is blank, so the numbers of the classes after "
            "it are unclear. Remove the line if it takes no number, or else write a name on it."
        )
    return readings.popitem()[1]


def _merge_names(lists: Iterable[Sequence[str]]) -> list[str]:
    """Returns the first list's names with any repeats, and then those that only others have."""
    first, *others = dict.fromkeys(map(tuple, lists))
    known = set(first)
    further = [name for name in dict.fromkeys(chain(*others)) if name not in known]
    return list(filter(None, [*first, *further]))


def _add_objects(
    objects: ObjectCollector,
    path: Path,
    names: Sequence[str],
    size: tuple[int, int],
    has_keypoints: bool,
) -> None:
    findings = objects.findings
    rows = set()
    for number, line in text_lines(path):
        where = f"{path.name}, line {number} ({line:.60})"
        try:
            row = tuple(map(float, line.split()))
        except ValueError:
            row = (0,)
        label, *values = row
        if has_keypoints and len(values) > 4:
            findings.note("YOLO's keypoints: left out, and the boxes kept", where)
            values = values[:4]
        in_range = all(abs(value) < _MAX_COORDINATE for value in values)
        if len(values) < 4 or len(values) % 2 or not in_range:
            findings.error(_LINE_FORM, where)
        elif label not in range(len(names)):
            findings.error(f"the class must be a number from 0 to {len(names) - 1}", where)
        elif row in rows:
            findings.note("repeated lines: left out", where)
        else:
            rows.add(row)
            name = names[int(label)]
            pixels = [value * size[place % 2] for place, value in enumerate(values)]
            if len(pixels) > 4:
                objects.add(name, mask=[pixels])
            else:
                x, y, width, height = pixels
                objects.add(name, (x - width / 2, y - height / 2, x + width / 2, y + height / 2))


def _polygons_are_poses(objects: ObjectCollector) -> bool:
    """Whether every polygon could also be a box followed by the same number of keypoints."""
    polygons = [item for item in objects.annotations if item["segmentation"]]
    if len({len(item["segmentation"][0]) for item in polygons}) != 1:
        return False
    for item in polygons:
        image = objects.images[item["image_id"]]
        points = np.reshape(item["segmentation"][0], (-1, 2)) / (image["width"], image["height"])
        centre, sides = points[:2]
        keypoints = points[2:]
        # An unlabelled keypoint is at 0, 0.
        inside = (np.abs(keypoints - centre) <= 0.55 * sides) | (keypoints == 0)
        values = keypoints.round(6).ravel()
        has_visibilities = len(values) % 3 == 0 and set(values[2::3]) <= {0, 1, 2}
        if not inside.all() and not has_visibilities:
            return False
    return True
