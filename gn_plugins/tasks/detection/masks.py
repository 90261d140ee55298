"""Pastes masks into their images as detectron2 does, with work and memory only for their boxes."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from detectron2.modeling import detector_postprocess
from detectron2.structures import Instances
from pycocotools import mask as mask_utils
from torch import Tensor

from ...data.records import Json

_STRIP_PIXELS = 2**21


def resized(instances: Instances, size: tuple[int, int]) -> Instances:
    """Scales a model's output to an image's height and width. Masks wait as ``box_masks``."""
    instances = instances.to("cpu")  # A copy, so the caller keeps its fields.
    if instances.has("pred_masks"):
        instances.box_masks = instances.pred_masks[:, 0].float()
        instances.remove("pred_masks")
    return detector_postprocess(instances, *size)


def with_pasted_masks(instances: Instances) -> Instances:
    """Turns the ``box_masks`` of ``resized`` into ``pred_masks`` (N, H, W), in place."""
    if instances.has("box_masks"):
        # Unlike torch's, numpy's zeros cost nothing until they are touched.
        pasted = np.zeros((len(instances), *instances.image_size), bool)
        for image, mask, box in zip(pasted, instances.box_masks, instances.pred_boxes, strict=True):
            for top, left, strip in _strips(mask, box, instances.image_size):
                image[top : top + strip.shape[0], left : left + strip.shape[1]] = strip
        instances.remove("box_masks")
        instances.pred_masks = torch.from_numpy(pasted)
    return instances


def encode_mask(mask: np.ndarray | Tensor) -> Json:
    """Returns a binary mask of shape (H, W) as compressed RLE that JSON can hold."""
    rle = mask_utils.encode(np.asfortranarray(mask, np.uint8))
    return rle | {"counts": rle["counts"].decode()}


def paste_as_rle(mask: Tensor, box: Tensor, size: tuple[int, int]) -> Json:
    """Returns a mask in the form of :func:`encode_mask`.

    Args:
        mask: probabilities of shape (M, M), which cover the box.
        box: XYXY, of shape (4,).
        size: the image's height and width.
    """
    height, width = size
    edges = []
    for top, left, strip in _strips(mask, box, size):
        changes = np.diff(strip.T, prepend=False, append=False)
        columns, rows = np.divmod(np.flatnonzero(changes), changes.shape[1])
        edges.append((left + columns) * height + top + rows)
    # A run that goes on from the foot of a column to the head of the next has an edge there twice.
    positions, counts = np.unique(np.concatenate(edges), return_counts=True)
    positions = positions[(counts == 1) & (positions < height * width)]
    runs = np.diff(positions, prepend=0, append=height * width)
    rle = mask_utils.frPyObjects({"size": size, "counts": runs.tolist()}, *size)
    return rle | {"counts": rle["counts"].decode()}


def _strips(
    mask: Tensor, box: Tensor, size: tuple[int, int]
) -> Iterator[tuple[int, int, np.ndarray]]:
    """Yields the top, the left and the pixels of the pasted mask, a few columns at a time."""
    x0, y0, x1, y1 = box.tolist()
    top, down = _bilinear_weights(y0, y1, size[0], mask.shape[0])
    left, across = _bilinear_weights(x0, x1, size[1], mask.shape[1])
    rows = down @ mask.numpy()
    step = max(_STRIP_PIXELS // len(rows), 1)
    for start in range(0, len(across), step):
        yield top, left + start, rows @ across[start : start + step].T >= 0.5


def _bilinear_weights(start: float, end: float, side: int, cells: int) -> tuple[int, np.ndarray]:
    """Returns a box's first pixel along one axis, and each pixel's share of each mask cell."""
    first = math.floor(start)
    pixels = np.arange(first, min(math.ceil(end), side), dtype=np.float32)
    places = (pixels + (0.5 - start)) * (cells / (end - start)) - 0.5
    return first, (1 - abs(places[:, None] - np.arange(cells, dtype=np.float32))).clip(min=0)
