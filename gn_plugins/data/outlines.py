"""From a mask to polygons."""

import cv2
import numpy as np
from pycocotools import mask as mask_utils

from .formats.coco.objects import as_rle
from .records import Mask

# Contours run through the centres of a mask's outermost pixels. On a finer grid that is nearly
# its edge.
_FINER = 4


def outlines(mask: Mask, size: tuple[int, int], tolerance: float = 0.5) -> list[np.ndarray]:
    """Traces each part of a mask, without its holes.

    Args:
        mask: Polygons or RLE.
        size: The image's height and width.
        tolerance: About how many pixels an outline may stray from the mask's edge.

    Returns:
        The x and y of each part's corners, as (N, 2).
    """
    rle = as_rle(mask, size)
    x, y, width, height = map(int, mask_utils.toBbox(rle))
    if not width:
        return []
    scale = _FINER if width * height < 2**18 else 1
    pixels = mask_utils.decode(rle)[y : y + height, x : x + width]
    pixels = np.ascontiguousarray(pixels.repeat(scale, axis=0).repeat(scale, axis=1))
    contours, _ = cv2.findContours(pixels, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    polygons = []
    for contour in contours:
        corners = cv2.approxPolyDP(contour, tolerance * scale, True)
        if len(corners) < 3:
            corners = contour
        if len(corners) >= 3:
            polygons.append((corners[:, 0] + 0.5) / scale + (x, y))
    return polygons
