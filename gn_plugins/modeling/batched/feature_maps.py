"""A batch's feature maps, and each image's own part of them."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from detectron2.structures import ImageList
from torch import Tensor

from ...ops.backends import layout_of

Size = tuple[int, int]


@dataclass
class FeatureMaps:
    images: ImageList
    levels: dict[str, Tensor]
    strides: dict[str, int]
    # In pixels, the size that each image would be padded to alone. None if each fills the maps.
    extents: list[Size] | None = None

    def sizes(self, name: str) -> list[Size]:
        """Each image's extent in one level."""
        assert self.extents is not None
        stride = self.strides[name]
        return [
            (math.ceil(height / stride), math.ceil(width / stride))
            for height, width in self.extents
        ]

    def for_pooling(self, name: str) -> tuple[Tensor, ...]:
        """A level as one map for each image, or as one for all if they fill it.

        RoIAlign treats a map's border specially, so it must see the image's own. It also casts the
        boxes to the map's dtype, and bf16 would move them by up to 4 pixels.
        """
        level = self.levels[name]
        dtype = torch.promote_types(level.dtype, torch.float32)
        if self.extents is None:
            return (level.to(dtype, memory_format=torch.contiguous_format).contiguous(),)
        return _Corners.apply(level, self.sizes(name), dtype)

    def trimmed(self) -> "FeatureMaps":
        """Without the padding, where all images have the same extent."""
        if self.extents is None:
            return self
        sizes = {name: self.sizes(name)[0] for name in self.levels}
        levels = {
            name: self.levels[name][..., :height, :width] for name, (height, width) in sizes.items()
        }
        return FeatureMaps(self.images, levels, self.strides)

    def each_alone(self) -> list["FeatureMaps"]:
        """The maps that each image would have in a batch of one."""
        parts = {
            name: level.split(1) if self.extents is None else self.for_pooling(name)
            for name, level in self.levels.items()
        }
        singles = []
        for index, size in enumerate(self.images.image_sizes):
            height, width = (
                self.images.tensor.shape[2:] if self.extents is None else self.extents[index]
            )
            image = ImageList(self.images.tensor[index : index + 1, :, :height, :width], [size])
            singles.append(
                FeatureMaps(
                    image, {name: part[index] for name, part in parts.items()}, self.strides
                )
            )
        return singles


class _Corners(torch.autograd.Function):
    """Contiguous copies of each sample's corner. With slices, each gradient would fill a whole batch."""

    @staticmethod
    def forward(
        ctx: Any, level: Tensor, sizes: list[Size], dtype: torch.dtype
    ) -> tuple[Tensor, ...]:
        ctx.shape, ctx.dtype, ctx.layout = level.shape, level.dtype, layout_of(level)
        corners = [
            level[index : index + 1, :, :height, :width]
            for index, (height, width) in enumerate(sizes)
        ]
        return tuple(
            [c.to(dtype, memory_format=torch.contiguous_format, copy=True) for c in corners]
        )

    @staticmethod
    def backward(ctx: Any, *corners: Tensor) -> tuple[Tensor, None, None]:
        whole = torch.empty(
            ctx.shape, dtype=ctx.dtype, device=corners[0].device, memory_format=ctx.layout
        )
        whole.zero_()
        for index, corner in enumerate(corners):
            whole[index : index + 1, :, : corner.shape[2], : corner.shape[3]] = corner
        return whole, None, None
