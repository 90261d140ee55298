"""From a COCO record to a detector's input."""

import copy
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import detection_utils
from detectron2.data import transforms as T
from detectron2.structures import Instances

from .coco_objects import as_rle
from .dataset import Record
from .image import read_resized
from .mirror import mirrored_labels


class DetectionMapper:
    """detectron2's DatasetMapper with our image reader, and with objects that may lack a mask."""

    def __init__(self, cfg: CfgNode, training: bool) -> None:
        self.training = training
        self.bgr = cfg.INPUT.FORMAT == "BGR"
        self.mask_format = cfg.INPUT.MASK_FORMAT if cfg.MODEL.MASK_ON else None
        self.crops = training and cfg.INPUT.CROP.ENABLED
        self.value_range = cfg.INPUT.VALUE_RANGE
        self.test_sizes = cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST
        self.mirrored = mirrored_labels(cfg.MODEL.CLASS_NAMES) if training else []
        steps = detection_utils.build_augmentation(cfg, is_train=True)
        if self.crops:
            steps.insert(0, T.RandomCrop(cfg.INPUT.CROP.TYPE, cfg.INPUT.CROP.SIZE))
        if cfg.INPUT.COLOR_JITTER:
            weights = (1 - cfg.INPUT.COLOR_JITTER, 1 + cfg.INPUT.COLOR_JITTER)
            steps += [T.RandomBrightness(*weights), T.RandomContrast(*weights), T.RandomSaturation(*weights)]
        self.augment = T.AugmentationList(steps)

    def __call__(self, record: Record) -> dict[str, Any]:
        size = (record["height"], record["width"]) if "height" in record else None
        picture, (height, width) = read_resized(record["file_name"], size, self.value_range, self._first_size)
        sample: dict[str, Any] = {"height": height, "width": width}
        image = np.array(picture)
        if self.training:
            augmented = T.AugInput(image)
            transforms, image = self.augment(augmented), augmented.image
            sample["instances"] = self._instances(record, transforms, image.shape[:2])
        image = image[:, :, ::-1] if self.bgr else image
        return sample | {"image": torch.from_numpy(image.transpose(2, 0, 1).copy())}

    def _first_size(self, height: int, width: int) -> tuple[int, int]:
        """In testing the reader does detectron2's resize, which spares three copies of a large photo."""
        if self.training or not self.test_sizes[0]:
            return height, width
        return T.ResizeShortestEdge.get_output_shape(height, width, *self.test_sizes)

    def _instances(self, record: Record, transforms: T.TransformList, size: tuple[int, int]) -> Instances:
        objects = [copy.copy(item) for item in record["annotations"] if not item["iscrowd"]]
        has_mask = torch.tensor(["segmentation" in item for item in objects], dtype=torch.bool)
        flipped = any(isinstance(transform, T.HFlipTransform) for transform in transforms.transforms)
        for item in objects:
            if flipped and self.mirrored:
                item["category_id"] = self.mirrored[item["category_id"]]
            if self.mask_format is None:
                item.pop("segmentation", None)
            elif self.crops and "segmentation" in item:
                # Cropping polygons needs shapely, and stops the run at the first that crosses itself.
                item["segmentation"] = as_rle(item["segmentation"], (record["height"], record["width"]))
            detection_utils.transform_instance_annotations(item, transforms, size)
            if self.mask_format is not None and "segmentation" not in item:
                item["segmentation"] = [] if self.mask_format == "polygon" else np.zeros(size, np.uint8)
        instances = detection_utils.annotations_to_instances(objects, size, self.mask_format)
        if not instances.has("gt_masks"):
            return instances[instances.gt_boxes.nonempty(1e-5)]
        if self.crops:
            instances.gt_boxes.tensor[has_mask] = instances.gt_masks.get_bounding_boxes().tensor[has_mask]
        if not has_mask.all():
            instances.gt_has_mask = has_mask
        return instances[instances.gt_boxes.nonempty(1e-5) & (instances.gt_masks.nonempty() | ~has_mask)]
