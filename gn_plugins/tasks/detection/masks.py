"""From a detector's small mask and its box to COCO's RLE, without an array of the whole image."""

import math

import numpy as np
from detectron2.layers import paste_masks_in_image
from pycocotools import mask as mask_utils
from torch import Tensor

from ...data.records import Json

_STRIP_PIXELS = 2**21


def pasted_rle(mask: Tensor, box: Tensor, size: tuple[int, int]) -> Json:
    """What detectron2 would paste into an image of ``size``, a few columns at a time."""
    height, width = size
    x0, y0, x1, y1 = box.tolist()
    left, top = max(math.floor(x0) - 1, 0), max(math.floor(y0) - 1, 0)
    right, rows = min(math.ceil(x1) + 1, width), min(math.ceil(y1) + 1, height) - top
    edges, step = [], max(_STRIP_PIXELS // rows, 1)
    for start in range(left, right, step):
        shifted = box - box.new_tensor([start, top, start, top])
        strip = paste_masks_in_image(mask[None], shifted[None], (rows, min(step, right - start)))[
            0
        ].numpy()
        columns, changes = np.diff(strip.T, prepend=False, append=False).nonzero()
        edges.append((start + columns) * height + top + changes)
    # A run that goes on from the foot of one column to the head of the next has an edge there twice.
    places, counts = np.unique(np.concatenate(edges), return_counts=True)
    runs = np.diff(
        places[(counts == 1) & (places < height * width)], prepend=0, append=height * width
    )
    rle = mask_utils.frPyObjects({"size": [height, width], "counts": runs.tolist()}, height, width)
    return {"size": rle["size"], "counts": rle["counts"].decode()}
