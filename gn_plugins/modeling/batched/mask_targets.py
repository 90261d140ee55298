"""The masks that a mask head is trained towards, made on the device and equal to detectron2's."""

from collections.abc import Iterator

import numpy as np
import torch
from detectron2.structures import BitMasks, Instances, PolygonMasks
from torch import Tensor
from torchvision.ops import roi_align

from ...transfer import upload

# COCO draws a polygon on a grid this many times finer than the mask.
_FINER = 5
# Of the bitmasks that are on the device at once, as floats.
_MOST_PIXELS = 2**25


def mask_targets(
    targets: list[Instances], image: np.ndarray, matched: np.ndarray, boxes: Tensor, side: int
) -> Tensor:
    """Crops each RoI's ground-truth mask to its box.

    Args:
        targets: Each image's objects, with ``gt_masks``.
        image: (R,), each RoI's image, in rising order.
        matched: (R,), the index of each RoI's object within its image.
        boxes: (R, 4).
        side: The height and width of the mask head's output.

    Returns:
        Booleans of shape (R, side, side), on the device of ``boxes``.
    """
    masks = {index: targets[index].gt_masks for index in np.unique(image).tolist()}
    if all(type(gt_masks) is PolygonMasks for gt_masks in masks.values()):
        shapes = [masks[i].polygons[j] for i, j in zip(image, matched, strict=True)]
        return rasterize(shapes, boxes, side)
    crops: list[Tensor] = []
    for index, gt_masks in masks.items():
        rows = slice(*np.searchsorted(image, [index, index + 1]))
        if type(gt_masks) is BitMasks:
            crops += _crop_bitmasks(gt_masks.tensor, matched[rows], boxes[rows], side)
        else:
            own = gt_masks[matched[rows].tolist()]
            crops.append(own.crop_and_resize(boxes[rows], side).to(boxes.device))
    return torch.cat(crops)


def _crop_bitmasks(bits: Tensor, matched: np.ndarray, boxes: Tensor, side: int) -> Iterator[Tensor]:
    """Yields the crops in pieces. crop_and_resize would copy a whole mask for each box."""
    step = len(boxes)
    if bits.numel() > _MOST_PIXELS:
        step = max(_MOST_PIXELS // bits[0].numel(), 1)
    for start in range(0, len(boxes), step):
        rows = slice(start, start + step)
        used, places = np.unique(matched[rows], return_inverse=True)
        rois = torch.cat([upload(places[:, None], boxes.device, boxes.dtype), boxes[rows]], dim=1)
        masks = upload(bits[used], boxes.device)[:, None]
        yield roi_align(masks.to(boxes.dtype), rois, side, 1.0, 0, aligned=True)[:, 0] >= 0.5


def rasterize(shapes: list[list[np.ndarray]], boxes: Tensor, side: int) -> Tensor:
    """Draws each list of polygons within its box, as (R, side, side) with pycocotools' pixels."""
    polygons = [polygon for shape in shapes for polygon in shape]
    if not polygons:
        return boxes.new_zeros((len(shapes), side, side), dtype=torch.bool)
    device = boxes.device
    corners = np.array([len(polygon) // 2 for polygon in polygons])
    box_of = np.repeat(np.arange(len(shapes)), [len(shape) for shape in shapes])
    following = np.arange(1, corners.sum() + 1)
    following[corners.cumsum() - 1] -= corners
    polygon_of = np.repeat(np.arange(len(polygons)), corners)
    polygon, box, end = upload(np.stack([polygon_of, box_of[polygon_of], following]), device)
    points = upload(np.concatenate(polygons).reshape(-1, 2), device)

    sizes = (boxes[:, 2:] - boxes[:, :2]).clamp(min=0.1)
    scales = torch.full_like(sizes, side) / sizes
    points = ((points - boxes[box, :2]) * scales[box] * _FINER + 0.5).trunc()
    crossed, row = _crossings(points, points[end], side)
    # Going down a column, each edge that is crossed leads into the polygon or out of it.
    turns = torch.zeros(len(polygons), side + 1, side, dtype=torch.int32, device=device)
    cell = (polygon[:, None] * (side + 1) + row) * side + torch.arange(side, device=device)
    turns.view(-1).index_add_(0, cell.flatten(), crossed.flatten().int())
    inside = turns[:, :side].cumsum(dim=1, dtype=torch.int32) & 1
    covered = inside.new_zeros(len(shapes), side, side)
    return covered.index_add_(0, upload(box_of, device), inside) > 0


def _crossings(first: Tensor, second: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """For each edge and column: whether the edge crosses the column's middle, and above which row.

    COCO walks along an edge's longer axis, one fine cell a step, and rounds the other coordinate.
    """
    lengths = (second - first).abs()
    flat = lengths[:, :1] >= lengths[:, 1:]
    backwards = torch.where(flat, first[:, :1] > second[:, :1], first[:, 1:] > second[:, 1:])
    x, y = torch.where(backwards, second, first).split(1, dim=1)
    run, rise = torch.where(backwards, first - second, second - first).split(1, dim=1)
    # The column's middle lies between this fine cell and the next.
    left = torch.arange(side, device=first.device, dtype=first.dtype) * _FINER + _FINER // 2
    crossed = (x <= left) != (x + run <= left)

    slope = torch.where(flat, rise / run, run / rise)
    if_flat = (y + slope * (left - x + (slope < 0)) + 0.5).trunc()
    steps = ((left + 0.5 - x) / slope).round()
    beyond = (x + slope * steps + 0.5 >= left + 1) == (slope > 0)
    fine_row = torch.where(flat, if_flat, y + steps - beyond.to(steps.dtype))
    row = ((fine_row - _FINER // 2) / _FINER).ceil().clamp(0, side)
    return crossed, row.nan_to_num().long()
