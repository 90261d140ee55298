"""A two-image COCO file with a red and a green box, to be bent in tests."""

import json

import numpy as np
from PIL import Image
from pycocotools import mask as mask_utils

BOXES = {1: [8, 8, 24, 20], 2: [50, 30, 30, 24]}


def picture():
    pixels = np.full((64, 96, 3), 40, np.uint8)
    pixels[8:28, 8:32], pixels[30:54, 50:80] = (250, 40, 40), (40, 250, 40)
    return pixels


def outline(box):
    x, y, width, height = box
    return [[x, y, x + width, y, x + width, y + height, x, y + height]]


def packed_rle(box):
    return {
        "size": [64, 96],
        "counts": mask_utils.frPyObjects(outline(box), 64, 96)[0]["counts"].decode(),
    }


def good():
    objects = [(image, category, box) for image in (1, 2) for category, box in BOXES.items()]
    return {
        "info": {},
        "images": [
            {"id": image, "file_name": f"{image}.png", "width": 96, "height": 64}
            for image in (1, 2)
        ],
        "categories": [{"id": 1, "name": "red"}, {"id": 2, "name": "green"}],
        "annotations": [
            {"id": number, "image_id": image, "category_id": category, "bbox": list(box)}
            | {"area": box[2] * box[3], "iscrowd": 0, "segmentation": outline(box)}
            for number, (image, category, box) in enumerate(objects, 1)
        ],
    }


def write(folder, content, name="data.json", images="."):
    (folder / images).mkdir(parents=True, exist_ok=True)
    for image in (1, 2):
        Image.fromarray(picture()).save(folder / images / f"{image}.png")
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(json.dumps(content))
    return folder / name


def change(section, index=None, drop=(), **values):
    """A function that edits one entry of a section, or all of them."""

    def apply(content):
        for entry in content[section] if index is None else [content[section][index]]:
            entry.update(
                {key: value(entry) if callable(value) else value for key, value in values.items()}
            )
            for key in drop:
                del entry[key]

    return apply


def bent(*changes):
    content = good()
    for apply in changes:
        apply(content)
    return content
