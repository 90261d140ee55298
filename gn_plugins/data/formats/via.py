"""The VGG Image Annotator's JSON, as an export or a project. One attribute of a region is its class."""

from pathlib import Path
from typing import Any

from ...errors import InputError, capped
from ..dataset import Dataset
from ..inventory import FileKind, register_file_kind
from ..media import starts_like
from ..records import Json
from .objects import Objects, ellipse, first_file
from .source import Source, register_format

_CLASS_ATTRIBUTES = ("class", "label", "category", "name", "type", "object")
_ONLY_CLASS = "object"
_VIA = register_file_kind(
    FileKind(
        "VIA",
        (".json",),
        starts_like(
            r'"region_attributes"|"_via_|"regions"\s*:\s*(\[\]|\{\}),\s*"file_attributes"', 2**16
        ),
    )
)


def _file(source: Source) -> Source | None:
    if source.path.is_file():
        return source if _images(source.json) else None
    files = source.inventory.of_kind(_VIA)
    return Source(str(files[0])) if files else None


def _images(content: Any) -> list[Json]:
    images = content.get("_via_img_metadata", content) if isinstance(content, dict) else {}
    first = next(iter(images.values()), None)
    return (
        list(images.values())
        if isinstance(first, dict) and {"filename", "regions"} <= first.keys()
        else []
    )


@register_format(lambda source: _file(source) is not None)
def read_via(source: Source) -> Dataset:
    if len(source.inventory.of_kind(_VIA)) > 1:
        files = capped(source.inventory.of_kind(_VIA))
        raise InputError(f"{source.name} has several VIA files. Give one of them: {files}.")
    file = _file(source) or source
    objects = Objects(source)
    folders = [source.root] if source.root else [file.path.parent, file.path.parent / "images"]
    with objects.reading(file.path, "whole VIA annotations"):
        images = [(image["filename"], _regions(image)) for image in _images(file.json)]
        attribute = _class_attribute(
            [region for _, regions in images for region in regions], file.path
        )
        for name, regions in images:
            image = first_file(folders, name)
            source.inventory.use([file.path, image])
            if (
                not regions
            ):  # VIA lists every image of a project, whether or not anyone has opened it.
                objects.add_unlabelled(image)
            elif objects.add_image(image):
                for region in regions:
                    _add_region(objects, name, region, attribute)
    return objects.dataset()


def _regions(image: Json) -> list[Json]:
    """VIA 1 keeps them in a dict."""
    return (
        list(image["regions"].values()) if isinstance(image["regions"], dict) else image["regions"]
    )


def _class_attribute(regions: list[Json], path: Path) -> str | None:
    used = sorted(
        {name for region in regions for name, value in region["region_attributes"].items() if value}
    )
    if len(used) < 2:
        return next(iter(used), None)
    for usual in _CLASS_ATTRIBUTES:
        if name := next((name for name in used if name.lower() == usual), None):
            return name
    raise InputError(
        f"{path.name}: the class could be in the attribute {' or '.join(used)}. Rename it to class."
    )


def _add_region(objects: Objects, image: str, region: Json, attribute: str | None) -> None:
    shape, name = (
        region["shape_attributes"],
        _ONLY_CLASS if attribute is None else region["region_attributes"].get(attribute),
    )
    names = (
        [own for own, ticked in name.items() if ticked]
        if isinstance(name, dict)
        else [name] * (name not in (None, ""))
    )
    if shape["name"] in ("point", "polyline"):
        objects.findings.note("points and lines: left out", image)
    elif len(names) != 1:
        objects.findings.error(
            f"a region needs exactly one value of its attribute {attribute!r}", image
        )
    elif shape["name"] == "rect":
        x, y, width, height = (float(shape[key]) for key in ("x", "y", "width", "height"))
        objects.add(names[0], (x, y, x + width, y + height))
    elif shape["name"] == "polygon":
        points = zip(shape["all_points_x"], shape["all_points_y"], strict=True)
        objects.add(names[0], mask=[[float(value) for point in points for value in point]])
    elif shape["name"] not in ("circle", "ellipse"):
        raise ValueError(f"the shape {shape['name']!r} is not known")
    else:
        radii = (
            (shape["r"], shape["r"]) if shape["name"] == "circle" else (shape["rx"], shape["ry"])
        )
        objects.add(
            names[0], mask=[ellipse(shape["cx"], shape["cy"], *radii, shape.get("theta", 0))]
        )
