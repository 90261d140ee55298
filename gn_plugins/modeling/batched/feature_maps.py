"""A batch's feature maps, each image's own part of them, and RoI pooling within that part."""

import math
from collections.abc import Callable
from dataclasses import dataclass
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


@dataclass
class FeatureMaps:
    """A padded batch of images, and the backbone's maps (N, C, H, W) of it by their names."""

    images: ImageList
    levels: dict[str, Tensor]
    strides: dict[str, int]
    # In pixels, the size that each image would be padded to alone. None if each fills the maps.
    extents: list[Size] | None = None

    def sizes(self, name: str) -> list[Size]:
        """Returns each image's height and width in one level."""
        assert self.extents is not None
        stride = self.strides[name]
        return [
            (math.ceil(height / stride), math.ceil(width / stride))
            for height, width in self.extents
        ]

    def for_pooling(self, name: str) -> tuple[Tensor, ...]:
        """Returns a level as one map for each image, or as one for all if they fill it.

        RoIAlign treats a map's border specially, so it must see the image's own. It also casts the
        boxes to the map's dtype, and bf16 would move them by up to 4 pixels.
        """
        level = self.levels[name]
        dtype = stats_dtype(level)
        if self.extents is None:
            return (level.to(dtype, memory_format=torch.contiguous_format).contiguous(),)
        return _Corners.apply(level, self.sizes(name), dtype)

    def trimmed(self) -> "FeatureMaps":
        """Returns the maps without their padding. All images must have the same extent."""
        if self.extents is None:
            return self
        levels = {}
        for name, level in self.levels.items():
            height, width = self.sizes(name)[0]
            levels[name] = level[..., :height, :width]
        return FeatureMaps(self.images, levels, self.strides)

    def split(self) -> list["FeatureMaps"]:
        """Returns the maps that each image would have in a batch of one."""
        singles = []
        for index, size in enumerate(self.images.image_sizes):
            pixels = self.images.tensor[index : index + 1]
            if self.extents is not None:
                height, width = self.extents[index]
                pixels = pixels[..., :height, :width]
            singles.append(FeatureMaps(ImageList(pixels, [size]), {}, self.strides))
        for name, level in self.levels.items():
            parts = level.split(1) if self.extents is None else self.for_pooling(name)
            for single, part in zip(singles, parts, strict=True):
                single.levels[name] = part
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
    level_maps: Callable[[str], tuple[Tensor, ...]],
    boxes: Tensor,
    image: np.ndarray,
    level: np.ndarray,
) -> Tensor:
    """detectron2's ``ROIPooler`` over maps in which each image has its own border.

    Args:
        pooler: Gives each level's RoIAlign.
        names: The names of its levels.
        level_maps: ``FeatureMaps.for_pooling``, cached so that two poolers share the copies.
        boxes: (R, 4).
        image: (R,), each box's image. It is on the host, so that nothing waits for the device.
        level: (R,), each box's level, also on the host.

    Returns:
        Features of shape (R, C, size, size).
    """
    pyramid = [level_maps(name) for name in names]
    parts = len(pyramid[0])
    # The map that each box is pooled from, and its image's index within that map.
    source = level * parts + image % parts
    place = image // parts
    order = np.argsort(source, kind="stable")
    forth, back, places = upload(np.stack([order, np.argsort(order), place[order]]), boxes.device)
    rois = torch.cat([places[:, None].to(boxes.dtype), boxes[forth]], dim=1)
    counts = np.bincount(source, minlength=len(pyramid) * parts)
    rois_by_map = iter(rois.split(counts.tolist()))
    pooled = []
    for align, maps in zip(pooler.level_poolers, pyramid, strict=True):
        pooled += [align(part, next(rois_by_map)) for part in maps]
    if len(pooled) == 1:
        return pooled[0]
    joined = torch.cat(pooled)
    del pooled
    return joined.index_select(0, back)
