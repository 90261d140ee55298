"""labelme: a JSON file of shapes for each image. Shapes with one label and one group id are one object."""

import base64
import io
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pycocotools import mask as mask_utils

from ...files import read_json
from ..dataset import Dataset
from ..media import IMAGE_SUFFIXES, locate
from ..records import Json
from .coco.objects import as_rle
from .objects import Objects, ellipse, first_file
from .source import Source, head_of, register_format

_FOLDERS = ("annotations", "labels", "json", "jsons")
_WITHOUT_AREA = ("point", "points", "line", "linestrip")


def _files(source: Source) -> list[Path]:
    return [path for path in source.files(".json", *_FOLDERS) if '"shapes"' in head_of(path, 2**12)]


@register_format(lambda source: bool(_files(source)))
def read_labelme(source: Source) -> Dataset:
    objects = Objects(source)
    for path in _files(source):
        with objects.reading(path, "whole labelme annotations"):
            _add_image(
                objects,
                path,
                read_json(path),
                [source.root] if source.root else [path.parent, source.path, source.path / "images"],
            )
    read = {image["file_name"] for image in objects.images}
    for path in source.entries:
        if path.suffix.lower() in IMAGE_SUFFIXES and path not in read:
            objects.findings.note("images that have no labelme file: left out", path.name)
    return objects.dataset()


def _add_image(objects: Objects, path: Path, content: Json, folders: list[Path]) -> None:
    beside, exists = locate(str(folders[0]), path.stem, IMAGE_SUFFIXES)
    image = Path(beside) if exists else first_file(folders, content["imagePath"])
    size = objects.add_image(image, content.get("imageWidth"), content.get("imageHeight"))
    groups = defaultdict(list)
    for number, shape in enumerate(content["shapes"] if size else ()):
        if shape.get("shape_type") in _WITHOUT_AREA or shape["label"] == "__ignore__":
            objects.findings.note("points, lines and shapes to ignore: left out", path.name)
        else:
            alone = shape.get("group_id") is None
            groups[shape["label"], alone, number if alone else shape["group_id"]].append(shape)
    for (label, *_), shapes in groups.items():
        assert size is not None
        # A rectangle beside an outline is that object's box, and no part of its mask.
        masks = [_mask(shape, size[::-1]) for shape in shapes if shape.get("shape_type") != "rectangle"]
        if not masks:
            corners = np.array([point for shape in shapes for point in shape["points"]], float)
            objects.add(label, [*corners.min(axis=0).tolist(), *corners.max(axis=0).tolist()])
        elif all(isinstance(mask, list) for mask in masks):
            objects.add(label, mask=[polygon for mask in masks for polygon in mask])
        else:
            objects.add(label, mask=mask_utils.merge([as_rle(mask, size[::-1]) for mask in masks]))


def _mask(shape: Json, size: tuple[int, int]) -> Any:
    kind, points = shape.get("shape_type") or "polygon", shape["points"]
    if kind == "circle":
        return [ellipse(points[0][0], points[0][1], radius := math.dist(*points), radius)]
    if kind in ("polygon", "rotation", "oriented_rectangle"):
        return [[float(value) for point in points for value in point]]
    if kind != "mask":
        raise ValueError(f"the shape {kind!r} is not known")
    whole = Image.new("1", size[::-1])
    try:
        whole.paste(
            Image.open(io.BytesIO(base64.b64decode(shape["mask"])), formats=["PNG"])
            .point(lambda v: 255 * (v > 0))
            .convert("1"),
            (int(points[0][0]), int(points[0][1])),
        )
    except OSError:
        raise ValueError("a mask is no PNG") from None
    return mask_utils.encode(np.asfortranarray(whole, np.uint8))
