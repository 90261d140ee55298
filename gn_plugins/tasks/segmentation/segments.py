"""Segment maps: read from a label image, turned into a prediction and back, and drawn.

A segment map is an integer array of shape (H, W). It holds 0 for an unlabelled pixel, and for any
other one more than the index of its segment.
"""

from collections.abc import Iterable, Sequence

import cv2
import numpy as np
from matplotlib import colormaps
from PIL import Image
from pycocotools import mask as mask_utils

from ...data.formats.label_images import IGNORED
from ...data.records import Annotation, Record
from ...errors import UnreadableFile, capped
from ..detection.masks import encode_mask
from ..pictures import draw_label, read_for_drawing

# A segment that covers less of the picture than this is drawn without its name.
_MIN_AREA_TO_NAME = 0.002


def read_segments(record: Record, size: tuple[int, int] | None = None) -> np.ndarray:
    """Reads a record's label image.

    Args:
        record: names the label image and lists its segments.
        size: the height and width that it must have, by default the record's.

    Returns:
        The segment map of ``record["segments"]``, as int32 of shape ``size``.

    Raises:
        UnreadableFile: if it is no PNG of that size, or has values that the record does not list.
    """
    path = record["labels_file"]
    size = size or (record["height"], record["width"])
    try:
        with Image.open(path, formats=["PNG"]) as image:
            ids = np.asarray(image, np.int32)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise UnreadableFile(path, f"its mask {path} cannot be read as a PNG: {error}") from None
    if ids.shape[:2] != size:
        raise UnreadableFile(
            path, f"its mask is {image.width}x{image.height}, not {size[1]}x{size[0]}"
        )
    if ids.ndim == 3:  # COCO spreads an id over the channels.
        ids = ids[..., :3] @ 256 ** np.arange(3, dtype=np.int32)[: ids.shape[2]]

    numbers = {0: 0, IGNORED: 0}
    for number, segment in enumerate(record["segments"], 1):
        numbers[segment["id"]] = number
    values, inverse = np.unique(ids, return_inverse=True)
    unknown = [value for value in values if value not in numbers]
    if unknown:
        raise UnreadableFile(
            path, f"its mask has values that are no class or segment: {capped(unknown)}"
        )
    return np.array([numbers[value] for value in values], np.int32)[inverse].reshape(size)


def as_prediction(segment_map: np.ndarray, classes: Iterable[tuple[int, int]]) -> list[Annotation]:
    """Turns a model's map of segments into annotations.

    Args:
        segment_map: integers of shape (H, W).
        classes: pairs of a value in the map and its class.

    Returns:
        For each pair, its "category_id" and its "segmentation" as RLE.
    """
    return [
        Annotation(category_id=label, segmentation=encode_mask(segment_map == value))
        for value, label in classes
    ]


def as_map(prediction: Sequence[Annotation], size: tuple[int, int]) -> np.ndarray:
    """Returns the segment map, of shape ``size``, of what :func:`as_prediction` returned."""
    segment_map = np.zeros(size, np.int32)
    for number, segment in enumerate(prediction, 1):
        segment_map[mask_utils.decode(segment["segmentation"]) > 0] = number
    return segment_map


def draw_segments(
    record: Record, segment_map: np.ndarray, labels: Sequence[int], classes: Sequence[str]
) -> Image.Image:
    """Colours, outlines and names the segments of an image.

    Args:
        record: names the image to draw on.
        segment_map: of shape (H, W).
        labels: the class of each segment.
        classes: the class names.

    Returns:
        The image with the segments, at a readable size.
    """
    image, _ = read_for_drawing(record)
    numbers = np.asarray(Image.fromarray(segment_map).resize(image.size, Image.Resampling.NEAREST))
    colours = [colormaps["tab20"](2 * label % 20 + label // 10 % 2)[:3] for label in labels]
    palette = 255 * np.array([(0, 0, 0), *colours])
    pixels = np.asarray(image)
    pixels = np.where(numbers[..., None] > 0, (pixels + palette[numbers]) / 2, pixels)
    pixels[1:][np.diff(numbers, axis=0) != 0] = 255
    pixels[:, 1:][np.diff(numbers, axis=1) != 0] = 255

    picture = Image.fromarray(pixels.astype(np.uint8))
    for number, label in enumerate(labels, 1):
        mask = numbers == number
        if mask.mean() >= _MIN_AREA_TO_NAME:
            # The name goes at the point that lies deepest within the segment.
            depth = cv2.distanceTransform(np.pad(mask, 1).astype(np.uint8), cv2.DIST_L2, 3)
            row, column = divmod(int(depth.argmax()), depth.shape[1])
            draw_label(picture, classes, label, (column, row), anchor="mm")
    return picture
