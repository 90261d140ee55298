"""From a record to a classifier's input.

In training, a mapper returns one view of the record as "image", with its "label". In testing it
returns "views", which has one more dimension in front.
"""

import math
import random
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
import torch
from detectron2.config import CfgNode
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

from ...data.copies import is_worth_copying, read_small_copy
from ...data.image import Readable, read_picture, shown_size
from ...data.records import Record, Sample
from ...data.video.clips import ClipSampler, clips_of_frames, read_clips, spatial_crops
from ...data.video.copies import read_training_clip
from ...errors import InputError
from ..mirror import mirrored_labels

Augmentation = Callable[[Tensor], Tensor]

_CACHED_IMAGES = 100_000
# The smallest random crop of an image is enlarged about this many times more than the largest.
_MOST_ZOOM = 4
_FLIP_DIMS = {"horizontal": -1, "vertical": -2}
# The principal components of ImageNet's RGB values in 0-1 (Krizhevsky et al., 2012), as columns.
_RGB_EIGENVALUES = torch.tensor([0.2175, 0.0188, 0.0045])
_RGB_EIGENVECTORS = torch.tensor(
    [[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]]
)


class _Mapper:
    """Flips the RGB views that a subclass reads, and puts their channels in the model's order.

    Args:
        cfg: the run's config.
        training: whether to return one augmented view with its label.
        extra, instead: augmentations that follow the config's. Each takes a uint8 tensor with the
            channels first, and keeps its size.
    """

    training_view: Callable[[Record], Tensor]
    test_views: Callable[..., Tensor]

    def __init__(
        self,
        cfg: CfgNode,
        training: bool,
        extra: Sequence[Augmentation] = (),
        instead: Sequence[Augmentation] | None = None,
    ) -> None:
        self.cfg = cfg
        self.options = cfg.INPUT
        self.training = training
        self.mirrored = mirrored_labels(cfg.MODEL.CLASS_NAMES) if training else []
        self.augmentations = [*(instead or ()), *extra]

    def __call__(self, record: Record) -> Sample:
        if not self.training:
            views = self.test_views(record.get("picture", record["file_name"]))
            return Sample(views=self.in_model_order(views, dim=1))
        pixels = self.training_view(record)
        label = record.get("label", 0)
        if self.options.RANDOM_FLIP != "none" and random.random() < 0.5:
            pixels = pixels.flip(_FLIP_DIMS[self.options.RANDOM_FLIP])
            if self.mirrored:
                label = self.mirrored[record["label"]]
        return self._training_sample(self.in_model_order(pixels, dim=0), label)

    def in_model_order(self, pixels: Tensor, dim: int) -> Tensor:
        """Returns RGB ``pixels`` with their channels, along ``dim``, in INPUT.FORMAT's order."""
        if self.options.FORMAT == "BGR":
            return pixels.flip(dim)
        return pixels

    def _training_sample(self, view: Tensor, label: int) -> Sample:
        for augment in self.augmentations:
            view = augment(view)
        return Sample(image=view, label=label)

    def _as_sample(self, view: Tensor, record: Record) -> Sample:
        if self.training:
            return self._training_sample(view, record["label"])
        return Sample(views=view[None])


class ImageMapper(_Mapper):
    """The GN paper's ImageNet augmentation, and its centre crop for testing.

    A view is uint8 of shape (3, S, S), where S is INPUT.CROP_SIZE.
    """

    def __call__(self, record: Record) -> Sample:
        if "values" not in record:
            return super().__call__(record)
        grey = record["values"]
        side = self.options.CROP_SIZE
        if len(grey) != side:
            grey = np.asarray(Image.fromarray(grey).resize((side, side), Image.Resampling.BILINEAR))
        return self._as_sample(torch.from_numpy(grey[None].repeat(3, axis=0)), record)

    def training_view(self, record: Record) -> Tensor:
        path = record["file_name"]
        if self.options.SMALL_IMAGES:
            return self._small_view(path)
        jitter = self.options.COLOR_JITTER
        value_range = self.options.VALUE_RANGE
        side = _MOST_ZOOM * self.options.CROP_SIZE
        gigabytes = self.cfg.DATALOADER.CACHE_GB
        if gigabytes and is_worth_copying(shown_size(path), side):
            picture = read_small_copy(record, None, value_range, side, gigabytes)
        else:
            picture = read_picture(path, value_range=value_range)
        picture = v2.RandomResizedCrop(self.options.CROP_SIZE)(picture)
        pixels = F.pil_to_tensor(v2.ColorJitter(jitter, jitter, jitter)(picture))
        weights = torch.randn(3) * self.options.PCA_LIGHTING * _RGB_EIGENVALUES
        lighting = 255 * (_RGB_EIGENVECTORS @ weights)
        return (pixels + lighting[:, None, None]).round().clamp(0, 255).byte()

    def test_views(self, source: Readable) -> Tensor:
        if self.options.SMALL_IMAGES:
            return self._small_view(source)[None]
        picture = read_picture(source, value_range=self.options.VALUE_RANGE)
        picture = F.resize(picture, self.options.MIN_SIZE_TEST)
        return F.pil_to_tensor(F.center_crop(picture, self.options.CROP_SIZE))[None]

    def _small_view(self, source: Readable) -> Tensor:
        """Crops the cached image, at random in training and at its centre in testing."""
        crop = self.options.CROP_SIZE
        spare = max(self.options.MIN_SIZE_TEST - crop, 0)
        top = left = spare // 2
        if self.training:
            top = random.randint(0, spare)
            left = random.randint(0, spare)
        pixels = _read_small(source, crop + spare, "RGB", self.options)
        return torch.from_numpy(pixels[top : top + crop, left : left + crop].transpose(2, 0, 1))


class VideoMapper(_Mapper):
    """A random window, scale and crop in training; evenly spread whole-frame clips in testing.

    A view is uint8 of shape (3, T, H, W).
    """

    def training_view(self, record: Record) -> Tensor:
        if self.options.MIN_SIZE_TRAIN_SAMPLING == "range":
            side = random.randint(*self.options.MIN_SIZE_TRAIN)
        else:
            side = random.choice(self.options.MIN_SIZE_TRAIN)
        video = self.options.VIDEO
        sampler = ClipSampler(
            video.NUM_FRAMES, video.STRIDE, video.FPS or None, position=random.random()
        )
        largest_side = max(self.options.MIN_SIZE_TRAIN)
        gigabytes = self.cfg.DATALOADER.CACHE_GB
        clip = read_training_clip(record, sampler, side, largest_side, gigabytes)
        # The crop comes first, so that fewer pixels are scaled.
        crop = self.options.CROP_SIZE
        frames = v2.RandomCrop(round(crop * min(clip.shape[2:]) / side))(clip.transpose(0, 1))
        return F.resize(frames, [crop, crop]).transpose(0, 1).contiguous()

    def test_views(self, source: str | np.ndarray) -> Tensor:
        video = self.options.VIDEO
        windows = (video.NUM_FRAMES, video.STRIDE, self.cfg.TEST.NUM_CLIPS)
        side = self.options.MIN_SIZE_TEST
        if isinstance(source, np.ndarray):
            clips = clips_of_frames(source, *windows, side)
        else:
            clips = read_clips(source, *windows, short_side=side, fps=video.FPS or None)
        return spatial_crops(clips, self.cfg.TEST.NUM_CROPS)


class VectorMapper(_Mapper):
    """An MLP's input. A view has shape (MODEL.MLP.INPUT_SIZE,).

    An image file is shrunk to the square, grey or RGB, that has as many values.
    """

    def __call__(self, record: Record) -> Sample:
        size = self.cfg.MODEL.MLP.INPUT_SIZE
        if "values" in record:
            values = record["values"]
        else:
            values = self._read_square(record.get("picture") or record["file_name"], size)
        if values.size != size:
            raise InputError(f"The model takes {size} values, and not {values.size}.")
        return self._as_sample(torch.from_numpy(values.reshape(-1)), record)

    def _read_square(self, source: Readable, size: int) -> np.ndarray:
        for mode in ("L", "RGB"):
            side = math.isqrt(size // len(mode))
            if side**2 * len(mode) == size:
                return _read_small(source, side, mode, self.options)
        raise InputError(
            f"The model takes {size} values, which is no square image. Give it a table."
        )


def _read_small(source: Readable, side: int, mode: str, options: CfgNode) -> np.ndarray:
    """Returns the central square of an image, shrunk to ``side``.

    Files are cached, since decoding one would take longer than a small model's step.
    """
    if isinstance(source, str):
        return _shrink_cached(source, side, mode, tuple(options.VALUE_RANGE))
    return _shrink(source, side, mode, options.VALUE_RANGE)


def _shrink(source: Readable, side: int, mode: str, value_range: tuple[float, ...]) -> np.ndarray:
    picture = read_picture(source, value_range=value_range).convert(mode)
    return np.array(ImageOps.fit(picture, (side, side)))


_shrink_cached = lru_cache(_CACHED_IMAGES)(_shrink)
