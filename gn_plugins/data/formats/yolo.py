"""YOLO: a text file for each image, with a line for each box or polygon in fractions of the image."""

import os
from pathlib import Path
from typing import Any

import yaml

from ...errors import InputError
from ..dataset import Dataset
from ..media import IMAGE_SUFFIXES, files_with
from .objects import Objects
from .source import SPLITS, Source, head_of, register_format, text_lines

_NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
# Exporters round, and let a box reach a little over the edge.
_MOST = 1.5


def _description(source: Source) -> Path | None:
    files = [source.path] if source.path.is_file() else source.entries
    return next((p for p in files if p.suffix.lower() in (".yaml", ".yml") and "names" in head_of(p)), None)


def _settings(path: Path) -> dict[str, Any]:
    try:  # Every value stays text, so that a class named "no" or "01" keeps its name.
        settings = yaml.load(path.read_bytes(), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(settings, dict) or not isinstance(settings.get("names"), list | dict):
        raise InputError(f'{path} is not a YOLO data.yaml: it needs a list of "names".')
    return settings


def _splits(source: Source) -> dict[str, Any]:
    """Roboflow lists a test split even where there is none."""
    if (path := _description(source)) is None:
        return {}
    settings = _settings(path)
    listed = {
        SPLITS[key]: value for key, value in settings.items() if key in SPLITS and value not in ("", "null")
    }
    places = {
        split: [
            _place(source, path, settings, own) for own in (value if isinstance(value, list) else [value])
        ]
        for split, value in listed.items()
    }
    return {split: own for split, own in places.items() if split != "test" or all(p.exists() for p in own)}


def _place(source: Source, path: Path, settings: dict[str, Any], listed: str) -> Path:
    """``path:`` often names the machine that exported it, and Roboflow's paths start one folder too high."""
    listed, beside = str(listed).replace("\\", "/"), path.parent
    folders = [source.root] if source.root else [beside / str(settings.get("path", "")), beside]
    spellings = [listed.removeprefix("../"), listed]
    places = [Path(os.path.normpath(folder / own)) for own in spellings for folder in folders]
    return next((place for place in places if place.exists()), places[-1])


def _recognises(source: Source) -> bool:
    names = {path.name for path in source.entries}
    beside = bool(names.intersection(_NAME_FILES)) and len(source.files(".txt", "obj_train_data")) > 1
    return (
        _description(source) is not None
        or ("images" in names and bool(source.files(".txt", "labels")) and "labels" in names)
        or beside
        or "obj.names" in names
    )


@register_format(_recognises, _splits)
def read_yolo(source: Source) -> Dataset:
    description = _description(source)
    settings = _settings(description) if description else {"names": _listed_names(source)}
    names = settings["names"]
    if isinstance(names, dict):
        if set(names) != set(map(str, range(len(names)))):
            raise InputError(f'{description}: the "names" must be numbered from 0, without gaps.')
        names = [names[str(number)] for number in range(len(names))]
    objects = Objects(source, names)
    places = (
        _splits(source)[source.split]
        if source.split
        else [source.path if source.path.is_dir() else source.path.parent]
    )
    labelled = 0
    for image in (image for place in places for image in _images(place, source)):
        if size := objects.add_image(image):
            labelled += _add_objects(objects, _labels_of(image), size, "kpt_shape" in settings)
    if objects.images and not labelled:
        raise InputError(
            f"{source.name} has no YOLO label files, such as {_labels_of(objects.images[0]['file_name'])}."
        )
    return objects.dataset()


def _listed_names(source: Source) -> list[str]:
    folders = (source.path, source.path / "labels", source.path.parent)
    for path in (folder / name for folder in folders for name in _NAME_FILES):
        if path.is_file():
            return [name for _, name in text_lines(path)]
    raise InputError(
        f"{source.name} is in YOLO's format, but does not name its classes. Give its data.yaml, or add a "
        "classes.txt with one name on each line."
    )


def _images(place: Path, source: Source) -> list[Path]:
    if place.is_dir():
        return files_with(IMAGE_SUFFIXES, place)[0]
    if not place.is_file():
        raise InputError(
            f"{source.name} lists {place}, which does not exist. Give the dataset's folder with --root."
        )
    return [Path(os.path.normpath(place.parent / line.replace("\\", "/"))) for _, line in text_lines(place)]


def _labels_of(image: Path) -> Path:
    above, found, below = str(image).rpartition("/images/")
    apart, beside = Path(f"{above}/labels/{below}").with_suffix(".txt"), image.with_suffix(".txt")
    return apart if found and (apart.exists() or not beside.exists()) else beside


def _add_objects(objects: Objects, path: Path, size: tuple[int, int], has_keypoints: bool) -> bool:
    """Whether the file exists. An image without one has no objects."""
    for number, line in text_lines(path) if path.is_file() else ():
        where = f"{path.name}, line {number} ({line:.60})"
        try:
            label, *values = map(float, line.split()[: 5 if has_keypoints else None])
        except ValueError:
            label, values = 0, []
        if len(values) < 4 or len(values) % 2 or not all(-_MOST < value < _MOST for value in values):
            objects.findings.error(
                "a line must be a class and then a box or a polygon, in fractions of the image", where
            )
        elif label not in range(len(objects.classes)):
            objects.findings.error(f"the class must be a number from 0 to {len(objects.classes) - 1}", where)
        elif len(pixels := [value * size[place % 2] for place, value in enumerate(values)]) > 4:
            objects.add(objects.classes[int(label)], mask=[pixels])
        else:
            x, y, width, height = pixels
            objects.add(
                objects.classes[int(label)], (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
            )
            if has_keypoints:
                objects.findings.note("YOLO's keypoints: left out, and the boxes kept", where)
    return path.is_file()
