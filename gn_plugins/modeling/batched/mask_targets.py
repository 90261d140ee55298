"""The masks that a mask head is trained towards, equal to detectron2's."""

from collections.abc import Iterator

import numpy as np
import torch
from detectron2.structures import BitMasks, Instances, PolygonMasks
from pycocotools import mask as coco_mask
from torch import Tensor
from torchvision.ops import roi_align

from ...transfer import upload

# Of the bitmasks that are on the device at once, as floats.
_MOST_PIXELS = 2**25


def mask_targets(
    targets: list[Instances],
    image: np.ndarray,
    matched: np.ndarray,
    boxes: Tensor,
    side: int,
    device: torch.device,
) -> Tensor:
    """Crops each RoI's ground-truth mask to its box.

    Args:
        targets: Each image's objects, with ``gt_masks``.
        image: (R,), each RoI's image, in rising order.
        matched: (R,), the index of each RoI's object within its image.
        boxes: (R, 4), on the host, so that nothing waits for the device.
        side: The height and width of the mask head's output.
        device: Where the result is wanted.

    Returns:
        Booleans of shape (R, side, side).
    """
    crops: list[Tensor] = []
    for index in np.unique(image):
        gt_masks = targets[index].gt_masks
        rows = slice(*np.searchsorted(image, [index, index + 1]))
        if type(gt_masks) is PolygonMasks:
            shapes = [gt_masks.polygons[place] for place in matched[rows]]
            crops.append(upload(rasterize(shapes, boxes[rows].numpy(), side), device))
        elif type(gt_masks) is BitMasks:
            crops += _crop_bitmasks(
                gt_masks.tensor, matched[rows], upload(boxes[rows], device), side
            )
        else:
            own = gt_masks[matched[rows].tolist()]
            crops.append(own.crop_and_resize(boxes[rows].to(device), side).to(device))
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


def rasterize(shapes: list[list[np.ndarray]], boxes: np.ndarray, side: int) -> Tensor:
    """Draws each list of polygons within its box, in half the time of ``crop_and_resize``."""
    scales = side / np.maximum(boxes[:, 2:] - boxes[:, :2], 0.1)
    outlines = []
    owners = []
    for index, shape in enumerate(shapes):
        for polygon in shape:
            points = (polygon.reshape(-1, 2) - boxes[index, :2]) * scales[index]
            outlines.append(points.ravel())
            owners.append(index)
    masks = np.zeros((len(shapes), side, side), bool)
    if outlines:
        drawn = coco_mask.decode(coco_mask.frPyObjects(outlines, side, side))
        for owner, part in zip(owners, drawn.astype(bool).transpose(2, 0, 1), strict=True):
            masks[owner] |= part
    return torch.from_numpy(masks)
