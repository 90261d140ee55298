"""Cuts a window out of an image and its objects: a tile to train on, or the whole image at another scale."""

import random

import numpy as np
from PIL import Image
from pycocotools import mask as mask_utils

from ...data.formats.coco.objects import as_rle
from ...data.records import Annotation, Record

# Left, top, width and height. It may reach beyond the image.
Window = tuple[int, int, int, int]

_GREY = (124, 116, 104)
# An object with less than this share of its box in the window is dropped.
_LEAST_VISIBLE = 0.25
# This share of the tiles is placed on an object. The others fall anywhere, and so teach the background.
_ON_AN_OBJECT = 0.75


def random_window(record: Record, tile: int, jitter: float) -> Window:
    """A tile, or without one the whole image, with sides longer or shorter by up to 1 + ``jitter`` times."""
    sides, zoom = (record["width"], record["height"]), (1 + jitter) ** random.uniform(-1, 1)
    width, height = (max(round(zoom * (tile or side)), 1) for side in sides)
    boxes = [item["bbox"] for item in record["annotations"] if not item["iscrowd"]]
    box = random.choice(boxes) if tile and boxes and random.random() < _ON_AN_OBJECT else None
    corner = []
    for axis, (side, length) in enumerate(zip(sides, (width, height), strict=True)):
        low, high = sorted((0, side - length))
        start = random.uniform(low, high)
        if box is not None:
            start = box[axis] + box[axis + 2] / 2 - random.uniform(0, length)
        corner.append(round(min(max(start, low), high)))
    return corner[0], corner[1], width, height


def cut_out(record: Record, picture: Image.Image, window: Window) -> Record:
    """The record of the window alone. ``picture`` is the record's own."""
    left, top, width, height = window
    part = Image.new("RGB", (width, height), _GREY)
    part.paste(picture, (-left, -top))
    objects = (_within(item, window) for item in record["annotations"] if not item["iscrowd"])
    return {
        **record,
        "picture": part,
        "width": width,
        "height": height,
        "annotations": [*filter(None, objects)],
    }


def _within(item: Annotation, window: Window) -> Annotation | None:
    left, top, width, height = window
    x, y, wide, high = item["bbox"]
    x0, y0 = max(x - left, 0), max(y - top, 0)
    x1, y1 = min(x + wide - left, width), min(y + high - top, height)
    visible = max(x1 - x0, 0) * max(y1 - y0, 0)
    if visible <= _LEAST_VISIBLE * min(wide * high, width * height):
        return None
    moved: Annotation = {**item, "bbox": [x0, y0, x1 - x0, y1 - y0]}
    if item.get("keypoints"):  # detectron2 hides those that fall outside.
        moved["keypoints"] = (
            (np.reshape(item["keypoints"], (-1, 3)) - (left, top, 0)).ravel().tolist()
        )
    if "segmentation" not in item:
        return moved
    mask = item["segmentation"]
    if isinstance(mask, dict):
        pixels = Image.fromarray(mask_utils.decode(mask)).crop(
            (left, top, left + width, top + height)
        )
        moved["segmentation"] = mask_utils.encode(np.asfortranarray(pixels))
    else:  # Polygons need no cutting, since they are drawn only inside the window.
        moved["segmentation"] = [
            (np.reshape(own, (-1, 2)) - (left, top)).ravel().tolist() for own in mask
        ]
    if visible < 0.999 * wide * high:
        moved["bbox"] = mask_utils.toBbox(as_rle(moved["segmentation"], (height, width))).tolist()
    return moved
