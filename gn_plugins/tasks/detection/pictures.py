"""Draws boxes, masks and keypoints."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from detectron2.utils.visualizer import Visualizer
from matplotlib import colormaps, rc_context
from PIL import Image, ImageDraw, ImageFont
from pycocotools import mask as mask_utils

from ...data.outlines import outlines
from ...data.records import Annotation, Record
from ..fonts import lettering
from ..pictures import draw_label, label_size, read_for_drawing
from .scores import by_score

_SAME_BOX_IOU = 0.7
# More labels than this would hide the picture, so a legend takes their place.
_MAX_LABELS = 40
# Without grey, which would pass for an annotation's white.
_COLOURS = [colormaps["tab10"](index)[:3] for index in range(10) if index != 7]


def worth_drawing(detections: Sequence[Annotation], threshold: float) -> list[Annotation]:
    """Selects the detections to show.

    Args:
        detections: those of one image.
        threshold: the minimum score.

    Returns:
        Those that reach the threshold, by falling score. Of several classes for one box only the
        best is kept, since their labels would overprint.
    """
    kept: list[Annotation] = []
    for item in by_score(detections):
        if item["score"] < threshold:
            break
        ious = mask_utils.iou([item["bbox"]], [other["bbox"] for other in kept], [0] * len(kept))
        if np.max(ious, initial=0) < _SAME_BOX_IOU:
            kept.append(item)
    return kept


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
    if len(objects) > _MAX_LABELS:
        picture.info.clear()  # Or the photo's metadata would be saved with the drawing.
        draw_quickly(picture, objects, classes, size)
        return picture

    scale = max(picture.size) / max(size)
    names = lettering(tuple(classes))
    with rc_context({"font.sans-serif": [names.family]}):
        visualizer = Visualizer(picture)
        visualizer._default_font_size = label_size(picture)
        for has_mask in (False, True):
            items = [item for item in objects if ("segmentation" in item) == has_mask]
            if not items:
                continue
            boxes = np.array([item["bbox"] for item in items]) * scale
            boxes[:, 2:] += boxes[:, :2]
            masks = None
            if has_mask:
                masks = [_polygons(item, size, scale) for item in items]
            visualizer.overlay_instances(
                boxes=boxes,
                masks=masks,
                keypoints=_keypoints(items, scale),
                # matplotlib would read a dollar sign as mathematics.
                labels=[_label(item, names.shown).replace("$", r"\$") for item in items],
                assigned_colors=[_COLOURS[item["category_id"] % len(_COLOURS)] for item in items],
                alpha=0.35,
            )
        return Image.fromarray(visualizer.output.get_image())


def draw_quickly(
    picture: Image.Image,
    objects: Sequence[Annotation],
    classes: Sequence[str],
    size: tuple[int, int],
) -> None:
    """Draws in place with Pillow, which is fast enough for videos and for crowds of objects.

    Args:
        picture: an RGB image.
        objects, classes: as in :func:`draw_objects`.
        size: the image's height and width before any resizing.
    """
    names = lettering(tuple(classes))
    side = max(picture.size)
    scale = side / max(size)
    crowded = len(objects) > _MAX_LABELS
    line_width = 1 if crowded else max(side // 400, 1)
    font = ImageFont.truetype(names.path, max(side // 50, 10))
    pen = ImageDraw.Draw(picture, "RGBA")

    for item in reversed(objects):
        colour = _rgb(item["category_id"])
        if "segmentation" in item:
            for part in outlines(item["segmentation"], size):
                pen.polygon((scale * part).ravel().tolist(), (*colour, 90))
        for x, y, visibility in np.reshape(item.get("keypoints", []), (-1, 3)):
            if visibility:
                pen.circle((scale * x, scale * y), 2 * line_width, colour)
        x, y, width, height = np.multiply(item["bbox"], scale)
        pen.rectangle((x, y, x + width, y + height), outline=colour, width=line_width)
        if not crowded:
            text = _label(item, names.shown)
            pen.text((x + 2, y + 1), text, "white", font, stroke_width=1, stroke_fill="black")

    if crowded:
        counts = Counter(item["category_id"] for item in objects)
        for row, (label, count) in enumerate(counts.most_common(len(_COLOURS))):
            pen.text(
                (6, 4 + 1.3 * row * font.size),
                f"{count} {names.shown[label]}",
                _rgb(label),
                font,
                stroke_width=3,
                stroke_fill="white",
            )


def draw_ground_truth(picture: Image.Image, record: Record, classes: Sequence[str]) -> None:
    """Adds the record's boxes in white. Their names go at the bottom, clear of detections'."""
    pen = ImageDraw.Draw(picture)
    for item in record["annotations"]:
        x, y, width, height = np.multiply(item["bbox"], picture.width / record["width"])
        pen.rectangle((x - 1, y - 1, x + width + 1, y + height + 1), outline="black", width=4)
        pen.rectangle((x, y, x + width, y + height), outline="white", width=2)
        draw_label(picture, classes, item["category_id"], (x + 4, y + height - 4), anchor="ld")


def _rgb(label: int) -> tuple[int, ...]:
    return tuple(round(255 * value) for value in _COLOURS[label % len(_COLOURS)])


def _label(item: Annotation, names: Sequence[str]) -> str:
    name = names[item["category_id"]]
    if "score" in item:
        return f"{name} {item['score']:.0%}"
    return name


def _polygons(item: Annotation, size: tuple[int, int], scale: float) -> list[np.ndarray]:
    """The Visualizer would keep a whole array for each mask, so it is given polygons."""
    parts = outlines(item["segmentation"], size, max(0.8, 1 / scale))
    return [(part * scale).ravel() for part in parts]


def _keypoints(items: Sequence[Annotation], scale: float) -> np.ndarray | None:
    """Returns (N, K, 3) for the Visualizer, or None if no object has keypoints."""
    count = max(len(item.get("keypoints", ())) for item in items)
    if not count:
        return None
    rows = [item.get("keypoints") or [0] * count for item in items]
    points = np.reshape(rows, (len(items), -1, 3)) * (scale, scale, 1)
    # The Visualizer shows scores above 0.05, which a brief training never gives.
    # Half the best score will do.
    scores = points[..., 2]
    np.maximum(scores, 0.1 * scores / scores.max(axis=1, keepdims=True).clip(1e-12), out=scores)
    return points
