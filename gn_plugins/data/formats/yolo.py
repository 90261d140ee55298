"""YOLO: a text file for each image, with a line for each box or polygon in fractions of the image."""

from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path

import numpy as np

from ...errors import InputError
from ..dataset import Dataset
from ..inventory import FileKind, register_file_kind
from ..media import starts_like
from .objects import Objects
from .pairs import Splits, annotation_files, images_of, pair_files, split_pairs, take_split
from .source import Source, read_text, register_format, text_lines
from .yolo_description import Description, description_of

_NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
# Exporters round, and let a box reach a little over the edge.
_MOST = 1.5
_LABELS = register_file_kind(
    FileKind(
        "YOLO labels", (".txt",), starts_like(r"(?m)\A\s*\d[\d.e+]*(?:[ \t]+[-+\d.,eE]+){4,}\s*$")
    )
)


def _recognises(source: Source) -> bool:
    if description_of(source) is not None or source.holds(_LABELS):
        return True
    # Labels that are all malformed must still get this format's message.
    names = {path.name.lower() for path in source.entries}
    if names.isdisjoint(_NAME_FILES):
        return False
    return bool(_named_after(images_of(source), source))


def _named_after(images: Sequence[Path], source: Source) -> list[Path]:
    stems = {image.stem for image in images}
    return [path for path in source.inventory.with_suffix({".txt"}) if path.stem in stems]


@lru_cache(1)
def _splits(source: Source) -> Splits:
    description = description_of(source)
    places = description.find_places(source) if description else {}
    images = images_of(source)
    labels = annotation_files(source.inventory, images, _LABELS)
    if not labels:
        source.require_supported()
        labels = _named_after(images, source)
    labels = [path for path in labels if path.name.lower() not in _NAME_FILES]
    return split_pairs(source.inventory, pair_files(source.inventory, images, labels), places)


@register_format(_recognises, _splits)
def read_yolo(source: Source) -> Dataset:
    description = description_of(source)
    splits = _splits(source)
    pairs = take_split(source, splits)
    if not any(pair.image and pair.labels for pair in pairs):
        raise InputError(
            f"{source.name} has no YOLO label file with an image of the same name. "
            "If the images are elsewhere, give that folder with --root."
        )
    all_labels = [pair.labels for own in splits.values() for pair in own if pair.labels]
    names = _class_names(source, description, all_labels)
    objects = Objects(source, _joined(list(names.values())))
    has_keypoints = description is not None and description.has_keypoints
    for pair in pairs:
        if pair.image is None:
            name = source.inventory.name_of(pair.files[0])
            objects.skipped.append((name, "no image has the name of this label file"))
        elif pair.labels is None and not pair.listed:
            objects.add_unlabelled(pair.image)
        elif (size := objects.add_image(pair.image)) and pair.labels:
            _add_objects(objects, pair.labels, names[pair.labels.parent], size, has_keypoints)
    if _polygons_are_poses(objects):
        raise InputError(
            f"The labels of {source.name} seem to be boxes with keypoints, and not polygons. To read "
            "the boxes, give a data.yaml that states their kpt_shape."
        )
    return objects.dataset()


def _class_names(
    source: Source, description: Description | None, labels: Sequence[Path]
) -> dict[Path, list[str]]:
    """Returns the names for each folder of labels, since labelImg numbers each folder's own."""
    folders = dict.fromkeys(path.parent for path in labels)
    if description is not None and description.names:
        return dict.fromkeys(folders, description.names)
    listings = {
        Path(name).parent: Path(name)
        for name in source.inventory.files
        if name.rpartition("/")[2].lower() in _NAME_FILES
    }
    for name in _NAME_FILES:  # One split of an export may be given alone.
        if (above := source.path.parent / name).is_file():
            listings.setdefault(above.parent, above)
    read_names = cache(lambda listing: _read_names(listing, labels))
    names = {}
    for folder in folders:
        nearest = next(
            (listings[own] for own in (folder, *folder.parents) if own in listings), None
        )
        if nearest is None and len({tuple(read_names(own)) for own in listings.values()}) == 1:
            nearest = next(iter(listings.values()))
        if nearest is not None:
            names[folder] = read_names(nearest)
        elif description is not None and description.count:
            names[folder] = [str(number) for number in range(description.count)]
        else:
            raise InputError(
                f"{folder} is in YOLO's format, but does not name its classes. Give its data.yaml, "
                "or add a classes.txt with one name on each line."
            )
    return names


def _read_names(listing: Path, labels: Sequence[Path]) -> list[str]:
    """Tools differ on whether a blank line takes a number, so the numbers in use must show it."""
    lines = [line.strip() for line in read_text(listing).rstrip().splitlines()]
    names = [line for line in lines if line]
    if names == lines:
        return names
    used = {line.split()[0].partition(".")[0] for path in labels for _, line in text_lines(path)}
    readings = [
        reading
        for reading in (names, lines)
        if used <= {str(number) for number, name in enumerate(reading) if name}
    ]
    if len({tuple(reading[int(number)] for number in used) for reading in readings}) != 1:
        raise InputError(
            f"{listing}: line {lines.index('') + 1} is blank, so the numbers of the classes after it "
            "are unclear. Remove the line if it takes no number, or else write a name on it."
        )
    return readings[0]


def _joined(lists: Sequence[list[str]]) -> list[str]:
    """Returns the first list's names, and then those that only the others have."""
    names = [name for name in lists[0] if name]
    others = dict.fromkeys(name for own in {tuple(own): 0 for own in lists} for name in own if name)
    known = set(names)
    return names + [name for name in others if name not in known]


def _add_objects(
    objects: Objects, path: Path, names: list[str], size: tuple[int, int], has_keypoints: bool
) -> None:
    findings = objects.findings
    rows = set()
    for number, line in text_lines(path):
        where = f"{path.name}, line {number} ({line:.60})"
        try:
            label, *values = row = tuple(map(float, line.split()))
        except ValueError:
            label, *values = row = (0,)
        if has_keypoints and len(values) > 4:
            findings.note("YOLO's keypoints: left out, and the boxes kept", where)
            values = values[:4]
        if (
            len(values) < 4
            or len(values) % 2
            or not all(-_MOST < value < _MOST for value in values)
        ):
            cause = "a line must be a class and then a box or a polygon, in fractions of the image"
            if _has_visibilities(values):
                cause = "lines with keypoints need a data.yaml that states their kpt_shape"
            findings.error(cause, where)
        elif label not in range(len(names)):
            findings.error(f"the class must be a number from 0 to {len(names) - 1}", where)
        elif row in rows:
            findings.note("repeated lines: left out", where)
        else:
            rows.add(row)
            _add_object(objects, names[int(label)], values, size)


def _add_object(objects: Objects, name: str, values: list[float], size: tuple[int, int]) -> None:
    pixels = [value * size[place % 2] for place, value in enumerate(values)]
    if len(pixels) > 4:
        objects.add(name, mask=[pixels])
    else:
        x, y, width, height = pixels
        objects.add(name, (x - width / 2, y - height / 2, x + width / 2, y + height / 2))


def _has_visibilities(values: Sequence[float]) -> bool:
    """Whether a box is followed by keypoints of x, y and visibility."""
    return len(values) > 4 and len(values) % 3 == 1 and set(values[6::3]) <= {0, 1, 2}


def _polygons_are_poses(objects: Objects) -> bool:
    """Whether every polygon could also be a box followed by the same number of keypoints."""
    polygons = [item for item in objects.annotations if item["segmentation"]]
    if len({len(item["segmentation"][0]) for item in polygons}) != 1:
        return False
    for item in polygons:
        image = objects.images[item["image_id"] - 1]
        points = np.reshape(item["segmentation"][0], (-1, 2)) / (image["width"], image["height"])
        centre, sides, keypoints = points[0], points[1], points[2:]
        # An unlabelled keypoint is at 0, 0.
        inside = (np.abs(keypoints - centre) <= 0.55 * sides) | (keypoints == 0)
        if not inside.all() and not _has_visibilities(points.round(6).ravel().tolist()):
            return False
    return True
