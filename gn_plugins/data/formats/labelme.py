"""labelme: a JSON file of shapes for each image. A label and a group id make one object."""

import base64
import io
import math
import os
import re
from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image
from pycocotools import mask as mask_utils

from ...files import Json, cache_folder, read_json, replacing
from ..dataset import Dataset
from ..digests import digest
from ..inventory import FileKind, register_file_kind
from ..media import ends_of, is_media_name
from ..records import Mask
from .coco.objects import as_rle, clean_mask
from .objects import ObjectCollector, ellipse, stated_image
from .pairs import read_pairs, take_split
from .source import Source, register_format

_WITHOUT_AREA = ("point", "points", "line", "linestrip")


def _is_labelme(path: Path) -> bool:
    """The image's own bytes may come before the shapes."""
    text = ends_of(path, 2**12)
    if re.match(r'\s*\{[^\[]*"(shapes|imageData)"\s*:', text):
        return True
    return '"shape_type"' in text and '"imagePath"' in text


_LABELME = register_file_kind(FileKind("labelme", (".json",), _is_labelme, per_image=True))


@register_format(
    lambda source: source.inventory.of_kind(_LABELME), lambda source: read_pairs(source, _LABELME)
)
def read_labelme(source: Source) -> Dataset:
    objects = ObjectCollector(source)
    for pair in take_split(source, read_pairs(source, _LABELME)):
        if pair.labels is None:
            objects.unlabelled.append(pair.files[0])
            continue
        with objects.reading(pair.labels, "whole labelme annotations"):
            content = read_json(pair.labels)
            image = pair.image or _image_elsewhere(source, pair.labels, content)
            _add_image(objects, pair.labels, image, content)
    return objects.dataset()


def _image_elsewhere(source: Source, path: Path, content: Json) -> Path:
    """Returns the image that the file names, or else a cached copy of the one that it holds."""
    image = stated_image(source, path, content.get("imagePath"))
    if image.is_file() or not content.get("imageData"):
        return image
    data = base64.b64decode(content["imageData"])
    suffix = image.suffix if is_media_name(image.name) else ".png"
    folder = cache_folder() / "labelme" / f"{digest(os.fsencode(path.parent)):016x}"
    copy = folder / f"{path.stem}{suffix}"
    if not copy.is_file() or copy.read_bytes() != data:
        with replacing(copy) as file:
            file.write(data)
    return copy


def _add_image(objects: ObjectCollector, path: Path, image: Path, content: Json) -> None:
    size = objects.add_image(image, content.get("imageWidth"), content.get("imageHeight"))
    if size is None:
        return
    groups = defaultdict(list)
    for number, shape in enumerate(content["shapes"]):
        if shape.get("shape_type") in _WITHOUT_AREA or shape["label"] == "__ignore__":
            objects.findings.note("points, lines and shapes to ignore: left out", path.name)
        elif shape.get("group_id") is None:
            groups[shape["label"], "alone", number].append(shape)
        else:
            groups[shape["label"], "group", shape["group_id"]].append(shape)
    for (label, *_), shapes in groups.items():
        # A rectangle beside an outline is that object's box, and no part of its mask.
        masks = [_mask(shape, size) for shape in shapes if shape.get("shape_type") != "rectangle"]
        if masks:
            objects.add(label, mask=_merge_masks(masks, size[::-1]))
        else:
            corners = np.array([point for shape in shapes for point in shape["points"]], float)
            objects.add(label, [*corners.min(axis=0).tolist(), *corners.max(axis=0).tolist()])


def _merge_masks(masks: list[Mask], size: tuple[int, int]) -> Mask:
    """``size`` is the image's height and width."""
    polygons = [mask[0] for mask in masks if isinstance(mask, list)]
    if len(polygons) == len(masks):
        return polygons
    checked = [clean_mask(mask, size)[0] for mask in masks]
    return mask_utils.merge([as_rle(mask, size) for mask in checked if mask])


def _mask(shape: Json, size: tuple[int, int]) -> Mask:
    """Returns one polygon or RLE. ``size`` is the image's width and height."""
    kind = shape.get("shape_type") or "polygon"
    points = shape["points"]
    if kind == "circle":
        radius = math.dist(*points)
        return [ellipse(points[0][0], points[0][1], radius, radius)]
    if kind in ("polygon", "rotation", "oriented_rectangle"):
        return [[float(value) for point in points for value in point]]
    if kind != "mask":
        raise ValueError(f"the shape {kind!r} is not known")
    whole = Image.new("1", size)
    try:
        patch = Image.open(io.BytesIO(base64.b64decode(shape["mask"])), formats=["PNG"])
        binary = patch.point(lambda value: 255 * (value > 0)).convert("1")
        whole.paste(binary, (int(points[0][0]), int(points[0][1])))
    except (OSError, Image.DecompressionBombError):
        raise ValueError("a mask is no PNG") from None
    return mask_utils.encode(np.asfortranarray(whole, np.uint8))
