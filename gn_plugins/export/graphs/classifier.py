"""Image and video classifiers, with the views that they are tested on."""

import math
from typing import Any

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn
from torch.nn import functional as F

from ...modeling import Classifier
from ...modeling.backbones.traits import traits_of
from .pixels import resized, size_of


class _ClassifierGraph(nn.Module):
    output_names = ("probabilities",)

    def __init__(self, cfg: CfgNode, model: Any) -> None:
        super().__init__()
        self.cfg, self.model = cfg, model

    def probabilities(self, views: Tensor, side: int) -> Tensor:
        """The mean over the views, whose short side is ``side``, and over the places of the pool in each."""
        model = self.model
        features = model.backbone(
            model.normalize(views[:, [2, 1, 0]] if self.cfg.INPUT.FORMAT == "BGR" else views)
        )
        features = features[model.feature]
        if features.dim() == 5:
            features = features.mean(dim=2)
        if features.dim() == 4:
            window = min(
                model.window, math.ceil(side / model.backbone.output_shape()[model.feature].stride)
            )
            features = F.avg_pool2d(features, window, stride=1).permute(0, 2, 3, 1).flatten(0, 2)
        return model.linear(features).softmax(dim=1).mean(dim=0)

    def at_test_size(self, height: Tensor, width: Tensor, rounding: float) -> Tensor:
        size = torch.stack([height, width]).double()
        return (self.cfg.INPUT.MIN_SIZE_TEST * size / size.min() + rounding).floor().long()


class ImageGraph(_ClassifierGraph):
    input_name = "image"

    @staticmethod
    def fits(cfg: CfgNode, model: Any) -> bool:
        return (
            type(model) is Classifier
            and traits_of(cfg).input == "image"
            and not cfg.INPUT.SMALL_IMAGES
        )

    def forward(self, image: Tensor) -> Tensor:
        crop, size = (
            self.cfg.INPUT.CROP_SIZE,
            self.at_test_size(size_of(image, 0), size_of(image, 1), 0),
        )
        start = ((size - crop).float() / 2).round().long()
        rows, columns = (start[axis] + torch.arange(crop) for axis in (0, 1))
        return self.probabilities(
            resized(image, size[0], size[1])[:, rows][None, :, :, columns], crop
        )


class VideoGraph(_ClassifierGraph):
    """It takes all of a video's frames, as (T, H, W, 3)."""

    input_name = "video"

    @staticmethod
    def fits(cfg: CfgNode, model: Any) -> bool:
        return type(model) is Classifier and traits_of(cfg).input == "video"

    def forward(self, video: Tensor) -> Tensor:
        settings, count, side = (
            self.cfg.INPUT.VIDEO,
            self.cfg.TEST.NUM_CLIPS,
            self.cfg.INPUT.MIN_SIZE_TEST,
        )
        length, size = (
            size_of(video, 0),
            self.at_test_size(size_of(video, 1), size_of(video, 2), 0.5),
        )
        last = (length - settings.NUM_FRAMES * settings.STRIDE).clamp(min=0).double()
        starts = (
            (torch.arange(count).double() * last / (count - 1)).round()
            if count > 1
            else (last[None] / 2).floor()
        )
        frames = (
            starts.long()[:, None] + settings.STRIDE * torch.arange(settings.NUM_FRAMES)
        ) % length
        pixels = resized(video[frames.flatten()].permute(1, 2, 0, 3).flatten(2), size[0], size[1])
        clips = pixels.reshape(
            count, settings.NUM_FRAMES, 3, pixels.shape[1], pixels.shape[2]
        ).transpose(1, 2)
        if self.cfg.TEST.NUM_CROPS > 1:
            corners = [((size - side) * half).div(2, rounding_mode="trunc") for half in range(3)]
            places = torch.arange(side)
            clips = torch.cat(
                [clips.index_select(3, y + places).index_select(4, x + places) for y, x in corners]
            )
        return self.probabilities(clips, side)
