"""From a COCO record to a detector's input."""

from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import detection_utils
from detectron2.data import transforms as T

from ...data.formats.coco.objects import as_rle
from ...data.image import read_picture
from ...data.records import Record, Sample
from ..image_mapper import ImageMapper, from_the_image
from ..mirror import mirrored_labels
from .windows import cut_out, random_window

# After these, polygons still fit and a box is still its mask's.
_WHOLE_IMAGE = (
    T.NoOpTransform,
    T.ResizeTransform,
    T.HFlipTransform,
    T.VFlipTransform,
    T.BlendTransform,
)


class DetectionMapper(ImageMapper):
    """Objects may lack a mask."""

    def __init__(self, cfg: CfgNode, *args: Any) -> None:
        super().__init__(cfg, *args)
        self.tile, self.jitter = cfg.INPUT.TILE, cfg.INPUT.SCALE_JITTER
        if self.tile:  # In testing, the tiles are cut from the image as it is.
            self.test_sizes = 0, 0
        self.mask_format = cfg.INPUT.MASK_FORMAT if cfg.MODEL.MASK_ON else None
        self.keypoints = (
            np.array(mirrored_labels(cfg.MODEL.KEYPOINT_NAMES)) if cfg.MODEL.KEYPOINT_ON else None
        )

    def __call__(self, record: Record) -> Sample:
        if self.training and (self.tile or self.jitter):
            picture = read_picture(
                record["file_name"], (record["height"], record["width"]), self.value_range
            )
            record = cut_out(record, picture, random_window(record, self.tile, self.jitter))
        return super().__call__(record)

    def targets(
        self,
        record: Record,
        transforms: T.TransformList,
        before: tuple[int, int],
        size: tuple[int, int],
    ) -> Sample:
        objects: list[Any] = [dict(item) for item in record["annotations"] if not item["iscrowd"]]
        has_mask = torch.tensor(["segmentation" in item for item in objects], dtype=torch.bool)
        cuts = not all(isinstance(transform, _WHOLE_IMAGE) for transform in transforms.transforms)
        # Cutting polygons needs shapely, and stops the run at the first that crosses itself.
        mask_format = self.mask_format and ("bitmask" if cuts else self.mask_format)
        for item in objects:
            item["category_id"] = self.label_after(transforms, item["category_id"])
            if mask_format is None:
                item.pop("segmentation", None)
            elif cuts and "segmentation" in item:
                item["segmentation"] = as_rle(item["segmentation"], before)
            points = item.pop("keypoints", None)
            if (
                self.keypoints is not None
            ):  # COCO counts pixels, and detectron2 measures from the corner.
                item["keypoints"] = np.reshape(
                    points or [0] * 3 * len(self.keypoints), (-1, 3)
                ) + np.array([0.5, 0.5, 0])
            detection_utils.transform_instance_annotations(
                item, transforms, size, keypoint_hflip_indices=self.keypoints
            )
            if self.keypoints is not None:
                item["keypoints"] = item["keypoints"].tolist()  # torch is slow on a list of arrays.
            if mask_format is not None and "segmentation" not in item:
                item["segmentation"] = [] if mask_format == "polygon" else np.zeros(size, np.uint8)
        instances = detection_utils.annotations_to_instances(objects, size, mask_format)
        if not instances.has("gt_masks"):
            return {"instances": instances[instances.gt_boxes.nonempty(1e-5)]}
        if cuts:
            instances.gt_masks.tensor &= torch.from_numpy(from_the_image(transforms, before))
            instances.gt_boxes.tensor[has_mask] = instances.gt_masks.get_bounding_boxes().tensor[
                has_mask
            ]
        if not has_mask.all():
            instances.gt_has_mask = has_mask
        return {
            "instances": instances[
                instances.gt_boxes.nonempty(1e-5) & (instances.gt_masks.nonempty() | ~has_mask)
            ]
        }
