"""Image and video classifiers, with the views that they are tested on."""

import math
from typing import Any

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn

from .pixels import resized, size_of


class _ClassifierGraph(nn.Module):
    output_names = ("probabilities",)

    def __init__(self, cfg: CfgNode, model: Any) -> None:
        super().__init__()
        self.cfg = cfg
        self.model = model

    def probabilities(self, views: Tensor) -> Tensor:
        """Returns class probabilities, averaged over the views and the pool's positions in each.

        Args:
            views: RGB pixels of shape (N, 3, H, W) or (N, 3, T, H, W).
        """
        if self.cfg.INPUT.FORMAT == "BGR":
            views = views[:, [2, 1, 0]]
        logits = self.model.logits(self.model.normalize(views))
        return logits.flatten(0, 1).softmax(dim=1).mean(dim=0)

    def test_size(self, height: Tensor, width: Tensor, rounding: float) -> Tensor:
        """Returns the height and width at which the short side is ``INPUT.MIN_SIZE_TEST``."""
        size = torch.stack([height, width]).double()
        return (self.cfg.INPUT.MIN_SIZE_TEST * size / size.min() + rounding).floor().long()


class ImageGraph(_ClassifierGraph):
    """Classifies the centre crop of an image (H, W, 3)."""

    input_name = "image"

    def forward(self, image: Tensor) -> Tensor:
        crop = self.cfg.INPUT.CROP_SIZE
        size = self.test_size(size_of(image, 0), size_of(image, 1), 0)
        start = ((size - crop).float() / 2).round().long()
        rows = start[0] + torch.arange(crop)
        columns = start[1] + torch.arange(crop)
        pixels = resized(image, size[0], size[1])
        return self.probabilities(pixels[:, rows][None, :, :, columns])


class VideoGraph(_ClassifierGraph):
    """Classifies evenly spaced clips of a whole video (T, H, W, 3)."""

    input_name = "video"

    def forward(self, video: Tensor) -> Tensor:
        num_frames = self.cfg.INPUT.VIDEO.NUM_FRAMES
        stride = self.cfg.INPUT.VIDEO.STRIDE
        num_clips = self.cfg.TEST.NUM_CLIPS
        side = self.cfg.INPUT.MIN_SIZE_TEST
        length = size_of(video, 0)
        size = self.test_size(size_of(video, 1), size_of(video, 2), 0.5)
        last = (length - num_frames * stride).clamp(min=0).double()
        if num_clips > 1:
            starts = (torch.arange(num_clips).double() * last / (num_clips - 1)).round()
        else:
            starts = (last[None] / 2).floor()
        frames = (starts.long()[:, None] + stride * torch.arange(num_frames)) % length
        pixels = resized(video[frames.flatten()].permute(1, 2, 0, 3).flatten(2), size[0], size[1])
        clips = pixels.reshape(num_clips, num_frames, 3, *pixels.shape[1:]).transpose(1, 2)
        if self.cfg.TEST.NUM_CROPS > 1:
            places = torch.arange(side)
            crops = []
            for half in range(3):
                top, left = ((size - side) * half).div(2, rounding_mode="trunc")
                crops.append(clips.index_select(3, top + places).index_select(4, left + places))
            clips = torch.cat(crops)
        # A trace cannot shrink the pool for a small map, so the pool must fit the short side.
        model = self.model
        shape = model.backbone.output_shape()[model.feature]
        model.window = min(model.window, math.ceil(side / shape.stride))
        return self.probabilities(clips)
