"""From a COCO record to a detector's input, whole or as a tile."""

import random
from functools import cached_property

import numpy as np
import torch
from detectron2.data import detection_utils
from detectron2.data import transforms as T
from PIL import Image
from pycocotools import mask as mask_utils

from ...data.formats.coco.objects import as_rle
from ...data.records import Annotation, Json, Record, Sample
from ..image_mapper import ImageMapper, from_the_image
from ..mirror import mirrored_labels
from ..recipe import clamp
from .masks import encode_mask

# Left, top, width and height. It may reach beyond the image.
_Window = tuple[int, ...]

# After these, polygons still fit and a box is still its mask's.
_WHOLE_IMAGE_TRANSFORMS = (
    T.NoOpTransform,
    T.ResizeTransform,
    T.HFlipTransform,
    T.VFlipTransform,
    T.BlendTransform,
)
_PADDING_COLOUR = (124, 116, 104)
# An object with less than this share of its box in the window is dropped.
_MIN_VISIBILITY = 0.25
# This share of the tiles is placed on an object. The others fall anywhere, to teach the background.
_FOREGROUND_FRACTION = 0.75


class DetectionMapper(ImageMapper):
    """Adds "instances" to a training sample, with boxes and any masks and keypoints.

    With INPUT.TILE or INPUT.SCALE_JITTER, it first cuts a random window out of the image. If only
    some objects have a mask, ``instances.gt_has_mask`` of shape (N,) says which.
    """

    def __call__(self, record: Record) -> Sample:
        tile = self.cfg.INPUT.TILE
        jitter = self.cfg.INPUT.SCALE_JITTER
        if self.training and (tile or jitter):
            picture, _ = self.read(record)
            record = _crop_record(record, picture, _random_window(record, tile, jitter))
        return super().__call__(record)

    def targets(
        self,
        record: Record,
        transforms: T.TransformList,
        before: tuple[int, int],
        size: tuple[int, int],
    ) -> Sample:
        crops = not all(isinstance(t, _WHOLE_IMAGE_TRANSFORMS) for t in transforms.transforms)
        # Cropping polygons needs shapely, and stops the run at the first that crosses itself.
        mask_format = "bitmask" if crops else self.cfg.INPUT.MASK_FORMAT
        mask_on = self.cfg.MODEL.MASK_ON

        objects: list[Json] = [dict(item) for item in record["annotations"] if not item["iscrowd"]]
        has_mask = torch.tensor(["segmentation" in item for item in objects], dtype=torch.bool)
        for item in objects:
            item["category_id"] = self.label_after(transforms, item["category_id"])
            keypoints = item.pop("keypoints", None)
            if not mask_on:
                item.pop("segmentation", None)
            elif crops and "segmentation" in item:
                item["segmentation"] = as_rle(item["segmentation"], before)
            elif isinstance(item.get("segmentation"), list):  # A resize would truncate integers.
                item["segmentation"] = [
                    np.array(polygon, float) for polygon in item["segmentation"]
                ]
            detection_utils.transform_instance_annotations(item, transforms, size)
            if mask_on and "segmentation" not in item:
                if mask_format == "polygon":
                    item["segmentation"] = []
                else:
                    item["segmentation"] = np.zeros(size, np.uint8)
            if self.cfg.MODEL.KEYPOINT_ON:
                points = np.reshape(keypoints or [0] * 3 * len(self._hflip_indices), (-1, 3))
                # COCO counts pixels, and detectron2 measures from the corner.
                item["keypoints"] = detection_utils.transform_keypoint_annotations(
                    np.add(points, (0.5, 0.5, 0)), transforms, size, self._hflip_indices
                ).tolist()  # torch is slow on a list of arrays.

        instances = detection_utils.annotations_to_instances(objects, size, mask_format)
        if not instances.has("gt_masks"):
            return Sample(instances=instances[instances.gt_boxes.nonempty(1e-5)])
        masks = instances.gt_masks
        if crops:
            masks.tensor &= torch.from_numpy(from_the_image(transforms, before))
            instances.gt_boxes.tensor[has_mask] = masks.get_bounding_boxes().tensor[has_mask]
        if not has_mask.all():
            instances.gt_has_mask = has_mask
        keep = instances.gt_boxes.nonempty(1e-5) & (masks.nonempty() | ~has_mask)
        return Sample(instances=instances[keep])

    @cached_property
    def _hflip_indices(self) -> np.ndarray:
        return np.array(mirrored_labels(self.cfg.MODEL.KEYPOINT_NAMES))


def _random_window(record: Record, tile: int, jitter: float) -> _Window:
    """Returns a tile, or else the whole image, with sides scaled by up to 1 + ``jitter``."""
    zoom = (1 + jitter) ** random.uniform(-1, 1)
    boxes = [item["bbox"] for item in record["annotations"] if not item["iscrowd"]]
    box = None
    if tile and boxes and random.random() < _FOREGROUND_FRACTION:
        box = random.choice(boxes)

    corner = []
    size = []
    for axis, side in enumerate((record["width"], record["height"])):
        length = max(round(zoom * (tile or side)), 1)
        low, high = sorted((0, side - length))
        start = random.uniform(low, high)
        if box:
            start = box[axis] + box[axis + 2] / 2 - random.uniform(0, length)
        corner.append(clamp(start, low, high))
        size.append(length)
    return (*corner, *size)


def _crop_record(record: Record, picture: Image.Image, window: _Window) -> Record:
    """``picture`` may be smaller than the record says, and then so is the new record's."""
    scale = picture.width / record["width"]
    left, top, *size = (round(scale * length) for length in window)
    crop = Image.new("RGB", size, _PADDING_COLOUR)
    crop.paste(picture, (-left, -top))
    width, height = window[2:]
    objects = [_crop_object(item, window) for item in record["annotations"] if not item["iscrowd"]]
    visible = list(filter(None, objects))
    return {**record, "picture": crop, "width": width, "height": height, "annotations": visible}


def _crop_object(item: Annotation, window: _Window) -> Annotation | None:
    """Returns the object in the window's coordinates, or None if too little of it is in there."""
    left, top, width, height = window
    x, y, box_width, box_height = item["bbox"]
    x0 = max(x - left, 0)
    y0 = max(y - top, 0)
    visible_width = max(min(x + box_width - left, width) - x0, 0)
    visible_height = max(min(y + box_height - top, height) - y0, 0)
    visible_area = visible_width * visible_height
    if visible_area <= _MIN_VISIBILITY * min(box_width * box_height, width * height):
        return None

    item = {**item, "bbox": [x0, y0, visible_width, visible_height]}
    if item.get("keypoints"):  # detectron2 hides those that fall outside.
        item["keypoints"] = _shift(item["keypoints"], left, top, 0)
    if "segmentation" in item:
        mask = item["segmentation"]
        if isinstance(mask, dict):
            pixels = Image.fromarray(mask_utils.decode(mask))
            mask = encode_mask(np.asarray(pixels.crop((left, top, left + width, top + height))))
        else:  # Polygons need no cutting, since they are drawn only inside the window.
            mask = [_shift(polygon, left, top) for polygon in mask]
        item["segmentation"] = mask
        if visible_area < 0.999 * box_width * box_height:
            item["bbox"] = mask_utils.toBbox(as_rle(mask, (height, width))).tolist()
    return item


def _shift(coordinates: list[float], *origin: int) -> list[float]:
    return (np.reshape(coordinates, (-1, len(origin))) - origin).ravel().tolist()
