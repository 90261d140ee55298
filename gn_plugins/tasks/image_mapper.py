"""From a record to the input of a detector or a segmentation model."""

from collections.abc import Sequence

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import detection_utils
from detectron2.data import transforms as T
from PIL import Image

from ..data.copies import is_worth_copying, read_small_copy
from ..data.image import read_resized
from ..data.records import Record, Sample
from .mirror import mirrored_labels


class ImageMapper:
    """detectron2's DatasetMapper with our image reader. A subclass adds the targets.

    Called with a record, it returns a sample with a uint8 "image" of shape (3, H, W), the
    original "height" and "width", and in training the targets.

    Args:
        cfg: the run's config.
        training: whether to augment the image and add the targets.
        extra: augmentations to apply after the others.
        instead: augmentations to apply in place of those that ``cfg`` describes.
    """

    def __init__(
        self,
        cfg: CfgNode,
        training: bool,
        extra: Sequence[T.Augmentation] = (),
        instead: Sequence[T.Augmentation] | None = None,
    ) -> None:
        self.cfg = cfg
        self.training = training
        self.mirrored = mirrored_labels(cfg.MODEL.CLASS_NAMES) if training else []
        options = cfg.INPUT
        # Tiles, crops and augmentations that we do not know may need the original's pixels.
        needs_original = options.TILE or options.CROP.ENABLED or instead is not None
        self.copy_side = 0
        if (
            training
            and cfg.DATALOADER.CACHE_GB
            and min(options.MIN_SIZE_TRAIN)
            and not needs_original
        ):
            self.copy_side = round(max(options.MIN_SIZE_TRAIN) * (1 + options.SCALE_JITTER))
        if instead is None:
            instead = _build_augmentations(cfg)
        elif cfg.INPUT.RANDOM_FLIP == "none":
            instead = [step for step in instead if not isinstance(step, T.RandomFlip)]
        self.augment = T.AugmentationList([*instead, *extra])

    def __call__(self, record: Record) -> Sample:
        picture, size = self.read(record)
        sample = Sample(height=size[0], width=size[1])
        image = np.array(picture)
        if self.training:
            aug_input = T.AugInput(image)
            transforms = self.augment(aug_input)
            if size != image.shape[:2]:  # The labels are those of the original.
                transforms = T.TransformList(
                    [T.ResizeTransform(*size, *image.shape[:2]), transforms]
                )
            image = aug_input.image
            sample |= self.targets(record, transforms, size, image.shape[:2])
        if self.cfg.INPUT.FORMAT == "BGR":
            image = image[:, :, ::-1]
        sample["image"] = torch.from_numpy(image.transpose(2, 0, 1).copy())
        return sample

    def read(self, record: Record) -> tuple[Image.Image, tuple[int, int]]:
        """Returns a record's picture, which may be shrunk, and its full height and width."""
        size = annotated_size(record)
        value_range = self.cfg.INPUT.VALUE_RANGE
        if self.training and size and "picture" in record:  # A window of what was read before.
            return record["picture"], size
        if size and is_worth_copying(size, self.copy_side):
            gigabytes = self.cfg.DATALOADER.CACHE_GB
            return read_small_copy(record, size, value_range, self.copy_side, gigabytes), size
        source = record.get("picture") or record["file_name"]
        return read_resized(source, size, value_range, self._size_to_read)

    def targets(
        self,
        record: Record,
        transforms: T.TransformList,
        before: tuple[int, int],
        size: tuple[int, int],
    ) -> Sample:
        """Returns the training targets, as further keys of the sample.

        Args:
            record: holds the annotations.
            transforms: what was done to the image.
            before, size: the image's height and width before and after that.
        """
        raise NotImplementedError

    def label_after(self, transforms: T.TransformList, label: int) -> int:
        """Returns the class that ``label`` becomes: a flip turns a left hand into a right one."""
        flips = sum(isinstance(transform, T.HFlipTransform) for transform in transforms.transforms)
        if flips % 2 and self.mirrored:
            return self.mirrored[label]
        return label

    def _size_to_read(self, height: int, width: int) -> tuple[int, int]:
        """In testing the reader does the resize, which spares three copies of a large photo."""
        options = self.cfg.INPUT
        side = options.MIN_SIZE_TEST
        if self.training or options.TILE or not side:  # Tiles are cut from the image as it is.
            return height, width
        if options.STRETCH:
            return side, side
        return T.ResizeShortestEdge.get_output_shape(height, width, side, options.MAX_SIZE_TEST)


def _build_augmentations(cfg: CfgNode) -> list[T.Augmentation]:
    options = cfg.INPUT
    steps = detection_utils.build_augmentation(cfg, is_train=True)
    if options.STRETCH and not options.TILE:
        steps.insert(0, T.Resize(max(options.MIN_SIZE_TRAIN)))
    if options.CROP.ENABLED:
        steps.insert(0, T.RandomCrop(options.CROP.TYPE, options.CROP.SIZE))
    if options.COLOR_JITTER:
        for jitter in (T.RandomBrightness, T.RandomContrast, T.RandomSaturation):
            steps.append(jitter(1 - options.COLOR_JITTER, 1 + options.COLOR_JITTER))
    return steps


def annotated_size(record: Record) -> tuple[int, int] | None:
    """Returns the height and width that the record gives for its image, if it gives any."""
    if "height" not in record:
        return None
    return record["height"], record["width"]


def from_the_image(transforms: T.TransformList, size: tuple[int, int]) -> np.ndarray:
    """Finds the pixels that are no padding. detectron2 0.6 pads masks with the image's grey.

    Args:
        transforms: what was done to an image.
        size: its height and width before that.

    Returns:
        A boolean array of the transformed image's shape (H, W).
    """
    return transforms.apply_segmentation(np.ones(size, np.uint8)) == 1
