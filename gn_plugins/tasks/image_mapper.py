"""From a record to the input of one of detectron2's models, whatever it is to find in the image."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import detection_utils
from detectron2.data import transforms as T

from ..data.image import read_resized
from ..data.records import Record, Sample
from .mirror import mirrored_labels


class ImageMapper:
    """detectron2's DatasetMapper with our image reader. A subclass adds the targets."""

    def __init__(
        self, cfg: CfgNode, training: bool, extra: Sequence[Any] = (), instead: Sequence[Any] | None = None
    ) -> None:
        self.training, self.bgr, self.value_range = training, cfg.INPUT.FORMAT == "BGR", cfg.INPUT.VALUE_RANGE
        self.stretch = cfg.INPUT.STRETCH and not cfg.INPUT.TILE
        self.test_sizes = cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST
        self.mirrored = mirrored_labels(cfg.MODEL.CLASS_NAMES) if training else []
        if instead is None:
            steps = self._augmentations(cfg)
        else:
            steps = [s for s in instead if cfg.INPUT.RANDOM_FLIP != "none" or not isinstance(s, T.RandomFlip)]
        self.augment = T.AugmentationList([*steps, *extra])

    def __call__(self, record: Record) -> Sample:
        size = (record["height"], record["width"]) if "height" in record else None
        source = record.get("picture") or record["file_name"]
        picture, size = read_resized(source, size, self.value_range, self._first_size)
        sample, image = Sample(height=size[0], width=size[1]), np.array(picture)
        if self.training:
            augmented = T.AugInput(image)
            transforms, image = self.augment(augmented), augmented.image
            sample |= self.targets(record, transforms, size, (image.shape[0], image.shape[1]))
        image = image[:, :, ::-1] if self.bgr else image
        sample["image"] = torch.from_numpy(image.transpose(2, 0, 1).copy())
        return sample

    def targets(
        self, record: Record, transforms: T.TransformList, before: tuple[int, int], size: tuple[int, int]
    ) -> Sample:
        """For an image that ``transforms`` took from the size ``before`` to ``size``."""
        raise NotImplementedError

    def label_after(self, transforms: T.TransformList, label: int) -> int:
        flips = sum(isinstance(transform, T.HFlipTransform) for transform in transforms.transforms)
        return self.mirrored[label] if flips % 2 and self.mirrored else label

    def _augmentations(self, cfg: CfgNode) -> list[T.Augmentation]:
        steps = detection_utils.build_augmentation(cfg, is_train=True)
        if self.stretch:
            steps.insert(0, T.Resize(max(cfg.INPUT.MIN_SIZE_TRAIN)))
        if cfg.INPUT.CROP.ENABLED:
            steps.insert(0, T.RandomCrop(cfg.INPUT.CROP.TYPE, cfg.INPUT.CROP.SIZE))
        if cfg.INPUT.COLOR_JITTER:
            weights = (1 - cfg.INPUT.COLOR_JITTER, 1 + cfg.INPUT.COLOR_JITTER)
            steps += [T.RandomBrightness(*weights), T.RandomContrast(*weights), T.RandomSaturation(*weights)]
        return steps

    def _first_size(self, height: int, width: int) -> tuple[int, int]:
        """In testing the reader does detectron2's resize, which spares three copies of a large photo."""
        if self.training or not self.test_sizes[0]:
            return height, width
        if self.stretch:
            return self.test_sizes[0], self.test_sizes[0]
        return T.ResizeShortestEdge.get_output_shape(height, width, *self.test_sizes)


def from_the_image(transforms: T.TransformList, size: tuple[int, int]) -> np.ndarray:
    """Which pixels are no padding. detectron2 0.6 pads masks with the image's grey."""
    return transforms.apply_segmentation(np.ones(size, np.uint8)) == 1
