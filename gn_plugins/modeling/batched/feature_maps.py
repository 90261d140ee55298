"""A padded batch, each image's own part of its feature maps, and RoI pooling within that part."""

from typing import Any

import numpy as np
import torch
from detectron2.modeling.poolers import ROIPooler, assign_boxes_to_levels
from detectron2.structures import Boxes, ImageList
from torch import Tensor

from ...ops.backends import layout_of
from ...ops.masked import stats_dtype
from ...transfer import upload

Size = tuple[int, int]
# The backbone's maps (N, C, H, W) by their names.
Features = dict[str, Tensor]


class PaddedImages(ImageList):
    """The images as ``GNRPN`` and our RoI heads take them, to run once for a whole batch.

    Attributes:
        extents: For each feature map, each image's own height and width in it. Empty if every image
            fills the maps.
        generators: Each image's source of random numbers. None is torch's global generator.
        per_image: Whether a loss is the mean of each image's own, and not the mean over all RoIs.
    """

    def __init__(self, tensor: Tensor, image_sizes: list[Size], per_image: bool = False) -> None:
        super().__init__(tensor, image_sizes)
        self.extents: dict[str, list[Size]] = {}
        self.generators: list[torch.Generator | None] = [None] * len(image_sizes)
        self.per_image = per_image

    def for_pooling(self, features: Features, name: str) -> tuple[Tensor, ...]:
        """Returns a level as one map for each image, or as one for all if they fill it.

        RoIAlign treats a map's border specially, so it must see the image's own. It also casts the
        boxes to the map's dtype, and bf16 would move them by up to 4 pixels.
        """
        level = features[name]
        dtype = stats_dtype(level)
        if self.extents:
            return _Corners.apply(level, self.extents[name], dtype)
        return (level.to(dtype, memory_format=torch.contiguous_format).contiguous(),)

    def trimmed(self, features: Features) -> Features:
        """Returns the maps without their padding. All images must have the same extent."""
        trimmed = dict(features)
        for name, ((height, width), *_) in self.extents.items():
            trimmed[name] = features[name][..., :height, :width]
        return trimmed

    def split(self, features: Features) -> list[Features]:
        """Returns the maps that each image would have in a batch of one."""
        singles: list[Features] = [{} for _ in self.image_sizes]
        for name, level in features.items():
            parts = self.for_pooling(features, name) if self.extents else level.split(1)
            for single, part in zip(singles, parts, strict=True):
                single[name] = part
        return singles


class _Corners(torch.autograd.Function):
    """Contiguous copies of each sample's corner. A slice's gradient would fill a whole batch."""

    @staticmethod
    def forward(
        ctx: Any, level: Tensor, sizes: list[Size], dtype: torch.dtype
    ) -> tuple[Tensor, ...]:
        ctx.shape = level.shape
        ctx.dtype = level.dtype
        ctx.layout = layout_of(level)
        corners = []
        for image, (height, width) in zip(level.split(1), sizes, strict=True):
            corner = image[..., :height, :width]
            corners.append(corner.to(dtype, memory_format=torch.contiguous_format, copy=True))
        return tuple(corners)

    @staticmethod
    def backward(ctx: Any, *corners: Tensor) -> tuple[Tensor, None, None]:
        whole = torch.empty(
            ctx.shape, dtype=ctx.dtype, device=corners[0].device, memory_format=ctx.layout
        )
        whole.zero_()
        for index, corner in enumerate(corners):
            whole[index, :, : corner.shape[2], : corner.shape[3]] = corner[0]
        return whole, None, None


def assign_levels(pooler: ROIPooler, boxes: Tensor) -> Tensor:
    """Returns the index (R,) of the level from which each of ``boxes`` (R, 4) is pooled."""
    return assign_boxes_to_levels(
        [Boxes(boxes)],
        pooler.min_level,
        pooler.max_level,
        pooler.canonical_box_size,
        pooler.canonical_level,
    )


def pool(
    pooler: ROIPooler,
    names: list[str],
    maps: dict[str, tuple[Tensor, ...]],
    boxes: Tensor,
    image: np.ndarray,
    level: np.ndarray,
) -> Tensor:
    """detectron2's ``ROIPooler`` over maps in which each image has its own border.

    Args:
        pooler: Gives each level's RoIAlign.
        names: The names of its levels.
        maps: Each level from ``PaddedImages.for_pooling``, which two poolers can share.
        boxes: (R, 4).
        image: (R,), each box's image. It is on the host, so that nothing waits for the device.
        level: (R,), each box's level, also on the host.

    Returns:
        Features of shape (R, C, size, size).
    """
    parts = len(maps[names[0]])
    # The map that each box is pooled from, and its image's index within that map.
    source = level * parts + image % parts
    place = image // parts
    order = np.argsort(source, kind="stable")
    forth, back, places = upload(np.stack([order, np.argsort(order), place[order]]), boxes.device)
    rois = torch.cat([places[:, None].to(boxes.dtype), boxes[forth]], dim=1)
    counts = np.bincount(source, minlength=len(names) * parts)
    rois_by_map = iter(rois.split(counts.tolist()))
    pooled = []
    for align, name in zip(pooler.level_poolers, names, strict=True):
        for index, part in enumerate(maps[name]):
            own = next(rois_by_map)
            # Each level is pooled at least once, so that its layers get a gradient.
            if own.shape[0] or not index:
                pooled.append(align(part, own))
    if len(pooled) == 1:
        return pooled[0]
    joined = torch.cat(pooled)
    del pooled
    return joined.index_select(0, back)
