"""The VGG Image Annotator's JSON, as an export or a project. One region attribute is the class."""

from pathlib import Path
from typing import Any

from ...errors import InputError
from ...files import Json, read_json
from ..dataset import Dataset
from ..inventory import FileKind, register_file_kind
from ..media import starts_like
from .objects import ObjectCollector, ellipse, first_file
from .source import Source, register_format

_CLASS_ATTRIBUTES = ("class", "label", "category", "name", "type", "object")
_EVIDENCE = r'"region_attributes"|"_via_|"regions"\s*:\s*(\[\]|\{\}),\s*"file_attributes"'
_VIA = register_file_kind(FileKind("VIA", (".json",), starts_like(_EVIDENCE, 2**16)))


def _images(content: Any) -> list[Json]:
    """Returns the entries of an export or a project, or none for other JSON."""
    if isinstance(content, dict):
        images = list(content.get("_via_img_metadata", content).values())
        match images:
            case [{"filename": _, "regions": _}, *_]:
                return images
    return []


@register_format(lambda source: source.inventory.of_kind(_VIA) or _images(source.json))
def read_via(source: Source) -> Dataset:
    file = source.require_one(source.inventory.of_kind(_VIA) or [source.path], "VIA files")
    folders = source.root_or(file.parent, file.parent / "images")
    objects = ObjectCollector(source)
    with objects.reading(file, "whole VIA annotations"):
        images = _images(source.json or read_json(file))
        for image in images:
            if isinstance(image["regions"], dict):  # As in VIA 1.
                image["regions"] = image["regions"].values()
        attribute = _class_attribute(images, file)
        for image in images:
            path = first_file(folders, image["filename"])
            source.inventory.use([file, path])
            # VIA lists every image of a project, whether or not anyone has opened it.
            if not image["regions"]:
                objects.unlabelled.append(path)
            elif objects.add_image(path):
                for region in image["regions"]:
                    _add_region(objects, image["filename"], region, attribute)
    return objects.dataset()


def _class_attribute(images: list[Json], path: Path) -> str | None:
    filled: set[str] = set()
    for image in images:
        for region in image["regions"]:
            filled.update(name for name, value in region["region_attributes"].items() if value)
    names = sorted(filled)
    if len(names) < 2:
        return min(names, default=None)
    for usual in _CLASS_ATTRIBUTES:
        for name in names:
            if name.lower() == usual:
                return name
    raise InputError(
        f"{path.name}: the class could be in the attribute {' or '.join(names)}. "
        "Rename it to class."
    )


def _add_region(objects: ObjectCollector, image: str, region: Json, attribute: str | None) -> None:
    shape = region["shape_attributes"]
    kind = shape["name"]
    name = "object" if attribute is None else region["region_attributes"].get(attribute)
    if isinstance(name, dict):  # Checkboxes.
        ticked = [option for option in name if name[option]]
        name = ticked[0] if len(ticked) == 1 else None

    if kind in ("point", "polyline"):
        objects.findings.note("points and lines: left out", image)
    elif name in (None, ""):
        objects.findings.error(
            f"a region needs exactly one value of its attribute {attribute!r}", image
        )
    elif kind == "rect":
        x, y, width, height = (float(shape[key]) for key in ("x", "y", "width", "height"))
        objects.add(name, (x, y, x + width, y + height))
    elif kind == "polygon":
        points = zip(shape["all_points_x"], shape["all_points_y"], strict=True)
        objects.add(name, mask=[[float(value) for point in points for value in point]])
    elif kind in ("circle", "ellipse"):
        radii = (shape["r"], shape["r"]) if kind == "circle" else (shape["rx"], shape["ry"])
        objects.add(name, mask=[ellipse(shape["cx"], shape["cy"], *radii, shape.get("theta", 0))])
    else:
        raise ValueError(f"the shape {kind!r} is not known")
