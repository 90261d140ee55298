"""Draws boxes, masks and keypoints."""

from collections.abc import Sequence

import numpy as np
from detectron2.structures.boxes import Boxes, pairwise_intersection
from matplotlib.colors import TABLEAU_COLORS
from PIL import Image, ImageColor, ImageDraw, ImageFont

from ...data.outlines import outlines
from ...data.records import Annotation, Record
from ..fonts import lettering, load_font
from ..pictures import draw_label, label_size, read_for_drawing
from .objects import corners_of, count_classes

# More labels than this would hide the picture, so a legend takes their place.
_MAX_LABELS = 40
# Without grey, which would pass for an annotation's white.
_COLOURS = [
    ImageColor.getrgb(str(code)) for name, code in TABLEAU_COLORS.items() if name != "tab:gray"
]
# Where a label may stand, in lines below its box's top edge, in order of preference.
_LABEL_ROWS = (-1, 0, 1, 2, -2, 3, 4, 5, -3)
_KEYPOINT_SCORE = 0.05

Rectangle = tuple[float, float, float, float]


def draw_objects(
    record: Record, objects: Sequence[Annotation], classes: Sequence[str]
) -> Image.Image:
    """Draws boxes, masks, keypoints, class names and any scores.

    Args:
        record: names the image to draw on.
        objects: annotations or detections, in the image's own pixels.
        classes: the class names.

    Returns:
        The image with the objects, at a readable size.
    """
    picture, size = read_for_drawing(record)
    picture.info.clear()  # Or the photo's metadata would be saved with the drawing.
    draw_on(picture, objects, classes, size)
    return picture


def draw_on(
    picture: Image.Image,
    objects: Sequence[Annotation],
    classes: Sequence[str],
    size: tuple[int, int],
) -> None:
    """Draws in place.

    Args:
        picture: an RGB image.
        objects, classes: as in :func:`draw_objects`.
        size: the image's height and width before any resizing.
    """
    scale = max(picture.size) / max(size)
    is_crowded = len(objects) > _MAX_LABELS
    line_width = 1 if is_crowded else max(max(picture.size) // 320, 1)
    boxes = scale * corners_of(objects)
    colours = [_colour(item["category_id"]) for item in objects]

    pen = ImageDraw.Draw(picture, "RGBA")
    for item, box, colour in reversed(list(zip(objects, boxes, colours, strict=True))):
        if "segmentation" in item:
            for part in outlines(item["segmentation"], size, max(0.8, 1 / scale)):
                # The black outline sets it off from a neighbour of the same class.
                pen.polygon((scale * part).ravel().tolist(), (*colour, 100), "black")
        pen.rectangle(box.tolist(), outline=colour, width=line_width)
        for x, y in scale * _visible_keypoints(item):
            pen.circle((x, y), 2 * line_width, colour, "white")

    names = lettering(tuple(classes))
    font = load_font(names.path, label_size(picture))
    if is_crowded:
        _draw_legend(pen, font, objects, names.shown)
        return
    texts = [_label(item, names.shown) for item in objects]
    sizes = [(font.getlength(text) + 4, 1.25 * font.size) for text in texts]
    places = place_labels(boxes, sizes, picture.size)
    for text, place, colour in zip(texts, places, colours, strict=True):
        pen.rectangle(place, (*colour, 220))
        is_light = np.dot(colour, (0.3, 0.6, 0.1)) > 140
        pen.text((place[0] + 2, place[1]), text, "black" if is_light else "white", font)


def place_labels(
    boxes: np.ndarray, sizes: Sequence[tuple[float, float]], page: tuple[int, int]
) -> list[Rectangle]:
    """Puts each label on the page, as near to its box's top left as the earlier labels allow.

    Args:
        boxes: left, top, right and bottom, of shape (N, 4).
        sizes, page: the width and the height of each label, and of the picture.
    """
    places: list[Rectangle] = []
    for box, (width, height) in zip(boxes.tolist(), sizes, strict=True):
        top = min(box[1], page[1] - height)
        candidates = []
        for row in _LABEL_ROWS:
            for left in (box[0], box[2] - width):
                x = max(min(left, page[0] - width), 0)
                y = max(min(top + row * height, page[1] - height), 0)
                candidates.append((x, y, x + width, y + height))
        covered = pairwise_intersection(Boxes(candidates), Boxes(places)).sum(dim=1)
        places.append(candidates[covered.round().argmin()])
    return places


def draw_ground_truth(picture: Image.Image, record: Record, classes: Sequence[str]) -> None:
    """Adds the record's boxes in white. Their names go at the bottom, clear of detections'."""
    pen = ImageDraw.Draw(picture)
    for item in record["annotations"]:
        x, y, width, height = np.multiply(item["bbox"], picture.width / record["width"])
        pen.rectangle((x - 1, y - 1, x + width + 1, y + height + 1), outline="black", width=4)
        pen.rectangle((x, y, x + width, y + height), outline="white", width=2)
        draw_label(picture, classes, item["category_id"], (x + 4, y + height - 4), anchor="ld")


def _draw_legend(
    pen: ImageDraw.ImageDraw,
    font: ImageFont.FreeTypeFont,
    objects: Sequence[Annotation],
    names: Sequence[str],
) -> None:
    counts = count_classes(objects)
    for row, (label, count) in enumerate(counts.most_common(len(_COLOURS))):
        place = (6, 4 + 1.3 * row * font.size)
        text = f"{count} {names[label]}"
        pen.text(place, text, _colour(label), font, stroke_width=3, stroke_fill="white")


def _colour(label: int) -> tuple[int, ...]:
    return _COLOURS[label % len(_COLOURS)]


def _label(item: Annotation, names: Sequence[str]) -> str:
    name = " ".join(names[item["category_id"]].split())
    if "score" in item:
        return f"{name} {item['score']:.0%}"
    return name


def _visible_keypoints(item: Annotation) -> np.ndarray:
    """A brief training never gives a keypoint the usual score, so half of the best will do."""
    points = np.reshape(item.get("keypoints", []), (-1, 3))
    threshold = min(_KEYPOINT_SCORE, points[:, 2].max(initial=0) / 2)
    return points[points[:, 2] > threshold, :2]
