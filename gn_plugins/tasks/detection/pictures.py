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
from ..pictures import readable_picture

_SAME_BOX = 0.7
# More labels than this would hide the picture, so a legend takes their place.
_MOST_LABELS = 40
# Without grey, which would pass for an annotation's white.
_COLOURS = [colormaps["tab10"](index)[:3] for index in range(10) if index != 7]


def worth_drawing(detections: Sequence[Annotation], threshold: float) -> list[Annotation]:
    """Those that reach the threshold. Of several classes for one box the best, as labels would overprint."""
    kept: list[Annotation] = []
    for item in sorted(detections, key=lambda item: -item["score"]):
        if item["score"] < threshold:
            break
        overlaps = mask_utils.iou(
            [item["bbox"]], [other["bbox"] for other in kept], [0] * len(kept)
        )
        if np.max(overlaps, initial=0) < _SAME_BOX:
            kept.append(item)
    return kept


def draw_objects(
    record: Record, objects: Sequence[Annotation], classes: Sequence[str]
) -> Image.Image:
    """The record's image at a readable size, with boxes, masks, class names and any scores."""
    image, size = readable_picture(record)
    if len(objects) > _MOST_LABELS:
        return Image.fromarray(draw_quickly(np.asarray(image), objects, classes, size))
    names = lettering(tuple(classes))
    with rc_context({"font.sans-serif": [names.family]}):
        return _overlaid(image, size, objects, names.shown)


def draw_quickly(
    pixels: np.ndarray,
    objects: Sequence[Annotation],
    classes: Sequence[str],
    size: tuple[int, int] | None = None,
) -> np.ndarray:
    """For a video's frames and for crowds of objects. ``size`` is the image's own, if it has been resized."""
    picture, names, size = (
        Image.fromarray(pixels),
        lettering(tuple(classes)),
        size or (pixels.shape[0], pixels.shape[1]),
    )
    side, crowded = max(picture.size), len(objects) > _MOST_LABELS
    pen, font = ImageDraw.Draw(picture, "RGBA"), ImageFont.truetype(names.path, max(side // 50, 10))
    scale, line = side / max(size), 1 if crowded else max(side // 400, 1)
    for item in reversed(objects):
        colour, (x, y, width, height) = (
            _rgb(item["category_id"]),
            np.multiply(item["bbox"], scale).tolist(),
        )
        for part in outlines(item["segmentation"], size) if "segmentation" in item else ():
            pen.polygon((scale * part).ravel().tolist(), (*colour, 90))
        for left, top, shown in np.reshape(item.get("keypoints", []), (-1, 3)):
            if shown:
                pen.circle((scale * left, scale * top), 2 * line, colour)
        pen.rectangle((x, y, x + width, y + height), outline=colour, width=line)
        if not crowded:
            label = f"{names.shown[item['category_id']]} {item['score']:.0%}"
            pen.text((x + 2, y + 1), label, "white", font, stroke_width=1, stroke_fill="black")
    counts = (
        Counter(item["category_id"] for item in objects).most_common(len(_COLOURS))
        if crowded
        else []
    )
    for row, (kind, count) in enumerate(counts):
        place, text = (6, 4 + 1.3 * row * font.size), f"{count} {names.shown[kind]}"
        pen.text(place, text, _rgb(kind), font, stroke_width=3, stroke_fill="white")
    return np.asarray(picture)


def _rgb(label: int) -> tuple[int, ...]:
    return tuple(round(255 * value) for value in _COLOURS[label % len(_COLOURS)])


def draw_truth(picture: Image.Image, record: Record, classes: Sequence[str]) -> None:
    """The record's own boxes in white, with their classes at the bottom, where no detection's label is."""
    names, pen, scale = (
        lettering(tuple(classes)),
        ImageDraw.Draw(picture),
        picture.width / record["width"],
    )
    font = ImageFont.truetype(names.path, max(max(picture.size) // 45, 12))
    for item in record["annotations"]:
        x, y, width, height = (side * scale for side in item["bbox"])
        pen.rectangle((x - 1, y - 1, x + width + 1, y + height + 1), outline="black", width=4)
        pen.rectangle((x, y, x + width, y + height), outline="white", width=2)
        pen.text(
            (x + 4, y + height - 4),
            names.shown[item["category_id"]],
            "white",
            font,
            "ld",
            stroke_width=2,
            stroke_fill="black",
        )


def _overlaid(
    image: Image.Image, size: tuple[int, int], objects: Sequence[Annotation], classes: Sequence[str]
) -> Image.Image:
    shown, scale = image.size, max(image.size) / max(size)
    canvas = Visualizer(np.asarray(image))
    canvas._default_font_size = max(max(shown) // 45, 12)
    for has_mask in (False, True):
        items = [item for item in objects if ("segmentation" in item) == has_mask]
        if not items:
            continue
        boxes = np.array([item["bbox"] for item in items]) * scale
        boxes[:, 2:] += boxes[:, :2]
        canvas.overlay_instances(
            boxes=boxes,
            masks=[_outlines(item, size, shown) for item in items] if has_mask else None,
            keypoints=_points(items, scale),
            labels=[_label(item, classes) for item in items],
            assigned_colors=[_COLOURS[item["category_id"] % len(_COLOURS)] for item in items],
            alpha=0.35,
        )
    return Image.fromarray(canvas.output.get_image())


def _outlines(item: Annotation, size: tuple[int, int], shown: tuple[int, int]) -> list[np.ndarray]:
    """Polygons, since the Visualizer would keep a whole array for each mask."""
    scale = max(shown) / max(size)
    return [
        (part * scale).ravel() for part in outlines(item["segmentation"], size, max(0.8, 1 / scale))
    ]


def _label(item: Annotation, classes: Sequence[str]) -> str:
    name = classes[item["category_id"]].replace(
        "$", r"\$"
    )  # matplotlib would read it as mathematics.
    return f"{name} {item['score']:.0%}" if "score" in item else name


def _points(items: Sequence[Annotation], scale: float) -> np.ndarray | None:
    count = max(len(item.get("keypoints", ())) for item in items)
    if not count:
        return None
    points = np.reshape(
        [item.get("keypoints") or [0] * count for item in items], (len(items), -1, 3)
    ) * (
        scale,
        scale,
        1,
    )
    # The Visualizer shows scores above 0.05, which a brief training never gives. Half the best will do.
    scores = points[..., 2]
    points[..., 2] = np.maximum(
        scores, 0.1 * scores / scores.max(axis=1, keepdims=True).clip(1e-12)
    )
    return points
