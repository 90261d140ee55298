"""Colours an image's segments, and names them."""

from collections.abc import Sequence

import cv2
import numpy as np
from matplotlib import colormaps
from PIL import Image, ImageDraw, ImageFont

from ...data.records import Record
from ..fonts import lettering
from ..pictures import readable_picture

_LEAST_SHARE_TO_NAME = 0.002


def draw_segments(
    record: Record, segment_map: np.ndarray, labels: Sequence[int], classes: Sequence[str]
) -> Image.Image:
    """``labels`` are the classes of the map's values from 1 on."""
    image, _ = readable_picture(record)
    places = np.asarray(Image.fromarray(segment_map).resize(image.size, Image.Resampling.NEAREST))
    colours = 255 * np.array(
        [(0, 0, 0), *(colormaps["tab20"](2 * label % 20 + label // 10 % 2)[:3] for label in labels)]
    )
    pixels = np.where(
        places[..., None] > 0, (np.asarray(image) + colours[places]) / 2, np.asarray(image)
    )
    pixels[1:][places[1:] != places[:-1]] = pixels[:, 1:][places[:, 1:] != places[:, :-1]] = 255
    picture, names = Image.fromarray(pixels.astype(np.uint8)), lettering(tuple(classes))
    pen, font = (
        ImageDraw.Draw(picture),
        ImageFont.truetype(names.path, max(max(image.size) // 45, 12)),
    )
    for place, label in enumerate(labels, 1):
        mask = places == place
        if mask.mean() >= _LEAST_SHARE_TO_NAME:  # At the point that lies deepest within it.
            depth = cv2.distanceTransform(np.pad(mask, 1).astype(np.uint8), cv2.DIST_L2, 3)
            row, column = divmod(int(depth.argmax()), depth.shape[1])
            pen.text(
                (column, row),
                names.shown[label],
                "white",
                font,
                "mm",
                stroke_width=2,
                stroke_fill="black",
            )
    return picture
