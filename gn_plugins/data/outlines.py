"""From a mask to polygons."""

from typing import Any

import cv2
import numpy as np
from pycocotools import mask as mask_utils

from .formats.coco.objects import as_rle

# Contours run through the centres of a mask's outermost pixels. On a finer grid that is nearly its edge.
_FINER = 4


def outlines(mask: Any, size: tuple[int, int], tolerance: float = 0.5) -> list[np.ndarray]:
    """The (N, 2) corners of each part, without its holes, within about ``tolerance`` pixels of its edge."""
    rle = as_rle(mask, size)
    x, y, width, height = map(int, mask_utils.toBbox(rle))
    if not width:
        return []
    finer = _FINER if width * height < 2**18 else 1
    pixels = (
        mask_utils.decode(rle)[y : y + height, x : x + width]
        .repeat(finer, axis=0)
        .repeat(finer, axis=1)
    )
    contours = cv2.findContours(
        np.ascontiguousarray(pixels), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE
    )[0]
    simpler = (cv2.approxPolyDP(contour, tolerance * finer, True) for contour in contours)
    corners = (
        own if len(own) > 2 else contour for own, contour in zip(simpler, contours, strict=True)
    )
    return [(own[:, 0] + 0.5) / finer + (x, y) for own in corners if len(own) > 2]
