"""From a labelled file to a classifier's input: one view in training, a stack of views in testing."""

import random
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from PIL import Image
from torch import Tensor
from torchvision.transforms import v2

from ...data.image import read_picture
from ...data.records import Record, Sample
from ...data.video.clips import clips_of_frames, read_clips, read_random_clip
from ..mirror import mirrored_labels
from .memory_mappers import grey_view, small_view

# The principal components of ImageNet's RGB values in 0-1 (Krizhevsky et al., 2012), as columns.
_RGB_EIGENVALUES = torch.tensor([0.2175, 0.0188, 0.0045])
_RGB_EIGENVECTORS = torch.tensor(
    [[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]]
)


class _Mapper:
    def __init__(self, cfg: CfgNode, training: bool) -> None:
        self.cfg, self.training = cfg, training
        self.mirrored = mirrored_labels(cfg.MODEL.CLASS_NAMES) if training else []

    def __call__(self, record: Record) -> Sample:
        settings, label = self.cfg.INPUT, record.get("label", 0)
        if self.training:
            pixels = self.training_view(record["file_name"])
            if settings.RANDOM_FLIP != "none" and random.random() < 0.5:
                pixels = pixels.flip(-1 if settings.RANDOM_FLIP == "horizontal" else -2)
                label = self.mirrored[record["label"]] if self.mirrored else label
        else:
            pixels = self.test_views(record.get("picture", record["file_name"]))
        if settings.FORMAT == "BGR":
            pixels = pixels.flip(0 if self.training else 1)
        return {"image": pixels, "label": label} if self.training else {"views": pixels}

    def training_view(self, path: str) -> Tensor:
        raise NotImplementedError

    def test_views(self, path: Any) -> Tensor:
        raise NotImplementedError


class ImageMapper(_Mapper):
    """The GN paper's ImageNet augmentation, and its centre crop for testing."""

    def __call__(self, record: Record) -> Sample:
        if "values" not in record:
            return super().__call__(record)
        pixels = grey_view(record["values"], self.cfg.INPUT.CROP_SIZE)
        return (
            {"image": pixels, "label": record["label"]}
            if self.training
            else {"views": pixels[None]}
        )

    def training_view(self, path: str) -> Tensor:
        if self.cfg.INPUT.SMALL_IMAGES:
            return self._small_view(path)
        jitter = self.cfg.INPUT.COLOR_JITTER
        image = v2.RandomResizedCrop(self.cfg.INPUT.CROP_SIZE)(self._picture(path))
        pixels = v2.functional.pil_to_tensor(v2.ColorJitter(jitter, jitter, jitter)(image))
        lighting = _RGB_EIGENVECTORS @ (
            torch.randn(3) * self.cfg.INPUT.PCA_LIGHTING * _RGB_EIGENVALUES
        )
        return (pixels + 255 * lighting[:, None, None]).round().clamp(0, 255).to(torch.uint8)

    def test_views(self, path: Any) -> Tensor:
        if self.cfg.INPUT.SMALL_IMAGES:
            return self._small_view(path)[None]
        image = v2.functional.resize(self._picture(path), self.cfg.INPUT.MIN_SIZE_TEST)
        return v2.functional.pil_to_tensor(
            v2.functional.center_crop(image, self.cfg.INPUT.CROP_SIZE)
        )[None]

    def _small_view(self, path: str) -> Tensor:
        settings = self.cfg.INPUT
        return small_view(
            path,
            settings.MIN_SIZE_TEST,
            settings.CROP_SIZE,
            self.training,
            tuple(settings.VALUE_RANGE),
        )

    def _picture(self, path: str) -> Image.Image:
        return read_picture(path, None, self.cfg.INPUT.VALUE_RANGE)


class VideoMapper(_Mapper):
    """A random window, scale and crop in training; evenly spread whole-frame clips in testing."""

    def training_view(self, path: str) -> Tensor:
        settings, video = self.cfg.INPUT, self.cfg.INPUT.VIDEO
        sizes = settings.MIN_SIZE_TRAIN
        side = (
            random.randint(*sizes)
            if settings.MIN_SIZE_TRAIN_SAMPLING == "range"
            else random.choice(sizes)
        )
        clip = read_random_clip(
            path,
            video.NUM_FRAMES,
            video.STRIDE,
            random.random(),
            short_side=side,
            fps=video.FPS or None,
        )
        return v2.RandomCrop(settings.CROP_SIZE)(clip).contiguous()

    def test_views(self, path: Any) -> Tensor:
        video, side, count = (
            self.cfg.INPUT.VIDEO,
            self.cfg.INPUT.MIN_SIZE_TEST,
            self.cfg.TEST.NUM_CLIPS,
        )
        if isinstance(path, np.ndarray):
            return self.crops(clips_of_frames(path, video.NUM_FRAMES, video.STRIDE, count, side))
        fps = video.FPS or None
        return self.crops(
            read_clips(path, video.NUM_FRAMES, video.STRIDE, count, short_side=side, fps=fps)
        )

    def crops(self, clips: Tensor) -> Tensor:
        side = self.cfg.INPUT.MIN_SIZE_TEST
        if self.cfg.TEST.NUM_CROPS == 1:
            return clips
        long_axis = -1 if clips.shape[-1] >= clips.shape[-2] else -2
        spare = clips.shape[long_axis] - side
        return torch.cat([clips.narrow(long_axis, start, side) for start in (0, spare // 2, spare)])
