"""Windows in training and tiles in testing, with a detector that is always right."""

import random
from functools import partial

import cv2
import numpy as np
import pytest
import torch
from detectron2.layers import paste_masks_in_image
from detectron2.modeling import detector_postprocess
from detectron2.structures import BitMasks, Boxes, Instances, pairwise_iou
from PIL import Image
from pycocotools import mask as mask_utils

from gn_plugins.tasks import task_of
from gn_plugins.tasks.detection.masks import resized
from gn_plugins.tasks.detection.tiles import detect_in_tiles, tiles_of

from ..support import DETECTOR, config


def find_bright_patches(pastes, samples):
    found = []
    for sample in samples:
        count, labels = cv2.connectedComponents((sample["image"][0] > 127).numpy().astype(np.uint8))
        masks = BitMasks(torch.from_numpy(labels) == torch.arange(1, count)[:, None, None])
        boxes = masks.get_bounding_boxes()
        own = Instances(labels.shape, pred_boxes=boxes, scores=torch.full((count - 1,), 0.9))
        own.pred_classes = torch.zeros(count - 1, dtype=torch.int64)
        own.pred_masks = masks.crop_and_resize(boxes.tensor, 28)[:, None].float()
        size = (sample["height"], sample["width"])
        found.append(detector_postprocess(own, *size) if pastes else resized(own, size))
    return found


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("test_size", [100, 200])
@pytest.mark.parametrize("pastes", [False, True])
def test_each_object_is_found_once_and_whole(seed, test_size, pastes):
    """Some are smaller than the overlap, and some larger than a tile."""
    rng, image, boxes = np.random.default_rng(seed), torch.zeros(3, 450, 750, dtype=torch.uint8), []
    for top, left in np.ndindex(3, 5):
        width, height = rng.integers(12, 130, 2)
        x, y = 150 * left + rng.integers(0, 140 - width), 150 * top + rng.integers(0, 140 - height)
        image[:, y : y + height, x : x + width] = 255
        boxes.append([x, y, x + width, y + height])
    cfg = config(*DETECTOR, "INPUT.TILE", "100", "INPUT.MIN_SIZE_TEST", str(test_size))
    found = detect_in_tiles(cfg, partial(find_bright_patches, pastes), image, 4)
    assert len(found) == len(boxes)
    assert pairwise_iou(Boxes(torch.tensor(boxes)), found.pred_boxes).amax(dim=1).min() > 0.95
    covered = paste_masks_in_image(found.box_masks, found.pred_boxes, (450, 750)).any(dim=0)
    assert (covered != (image[0] > 0)).sum() < 0.02 * covered.sum()


@pytest.mark.parametrize("size", [(30, 40), (100, 100), (101, 777)])
def test_tiles_cover_the_image(size):
    covered = np.zeros(size, bool)
    for x0, y0, x1, y1 in tiles_of(*size, 100).tolist():
        assert max(x1 - x0, y1 - y0) <= 100
        covered[y0:y1, x0:x1] = True
    assert covered.all()


@pytest.mark.parametrize("options", [["INPUT.TILE", "64"], ["INPUT.SCALE_JITTER", "0.6"]])
@pytest.mark.parametrize("mask_format", ["polygon", "bitmask"])
def test_targets_stay_on_their_objects(options, mask_format, tmp_path):
    polygon = [[30, 20, 110, 20, 30, 90]]
    rle = mask_utils.merge(mask_utils.frPyObjects(polygon, 120, 160))
    Image.fromarray(255 * mask_utils.decode(rle)).save(tmp_path / "a.png")
    item = {"category_id": 0, "bbox": [30, 20, 80, 70], "bbox_mode": 1, "iscrowd": 0}
    item["segmentation"] = polygon if mask_format == "polygon" else rle
    record = {
        "file_name": str(tmp_path / "a.png"),
        "height": 120,
        "width": 160,
        "annotations": [item],
    }
    cfg = config(
        *DETECTOR, *options, "INPUT.MASK_FORMAT", mask_format, "INPUT.MIN_SIZE_TRAIN", "128,128"
    )
    mapper, seen = task_of(cfg).data.mapper(cfg, True), set()
    for seed in range(12):
        random.seed(seed), np.random.seed(seed)
        sample = mapper(record)
        if len(own := sample["instances"]):
            bright, boxes = BitMasks(sample["image"][:1] > 190), own.gt_boxes.tensor
            assert (bright.get_bounding_boxes().tensor - boxes).abs().max() < 4.5
            differ = bright.crop_and_resize(boxes, 14) != own.gt_masks.crop_and_resize(boxes, 14)
            assert differ.float().mean() < 0.1
            seen.add(tuple(boxes[0].tolist()))
    assert len(seen) > 6
