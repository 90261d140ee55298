"""Mask targets made for a whole batch equal detectron2's, pixel for pixel."""

import sys

import numpy as np
import pytest
import torch
from detectron2.structures import BitMasks, Instances, PolygonMasks

from gn_plugins.data.sources import read_dataset
from gn_plugins.modeling.batched.mask_targets import mask_targets, rasterize


def boxes_near(shapes, generator):
    corners = [np.concatenate(shape).reshape(-1, 2) for shape in shapes]
    boxes = np.array([[*points.min(0), *points.max(0)] for points in corners])
    return torch.tensor(
        boxes + generator.normal(0, 0.15, boxes.shape) * np.tile(boxes[:, 2:] - boxes[:, :2], 2)
    ).float()


def require_pycocotools_pixels(shapes, boxes, side):
    expected = PolygonMasks(shapes).crop_and_resize(boxes, side)
    assert 0.05 < expected.float().mean() < 0.95
    assert torch.equal(rasterize(shapes, boxes.numpy(), side), expected)


@pytest.mark.parametrize("side", [14, 28])
@pytest.mark.parametrize("whole_numbers", [False, True])
def test_tangled_polygons(side, whole_numbers):
    """Whole numbers put corners and edges exactly on the lines where rounding decides."""
    generator = np.random.default_rng(0)
    shapes = [
        [
            generator.uniform(0, 28, 2 * generator.integers(3, 9))
            for _ in range(generator.integers(1, 4))
        ]
        for _ in range(1500)
    ]
    boxes = boxes_near(shapes, generator)
    boxes[0, 2:] = boxes[0, :2] + 0.01
    if whole_numbers:
        shapes = [[polygon.round() for polygon in shape] for shape in shapes]
        boxes = torch.tensor([[0.0, 0, 28, 28], [4, 2, 18, 30], [0, 0, 20, 20]]).repeat(500, 1)
    require_pycocotools_pixels(shapes, boxes, side)


def test_cocos_own_polygons(real_data):
    records = read_dataset(str(real_data / "coco/annotations/instances_train2017.json")).records
    outlines = [item["segmentation"] for record in records for item in record["annotations"]]
    shapes = [
        [np.array(polygon, float) for polygon in shape]
        for shape in outlines
        if isinstance(shape, list)
    ] * 5
    require_pycocotools_pixels(shapes, boxes_near(shapes, np.random.default_rng(0)), 28)


@pytest.mark.parametrize("masks_at_once", [1, 2, 3])
def test_a_batch_may_mix_bitmasks_polygons_and_images_without_objects(
    masks_at_once, device, monkeypatch
):
    monkeypatch.setattr(
        sys.modules[mask_targets.__module__], "_MOST_PIXELS", masks_at_once * 40 * 40
    )
    generator = np.random.default_rng(0)
    polygons = PolygonMasks([[generator.uniform(0, 40, 10)] for _ in range(3)])
    kinds = [BitMasks.from_polygon_masks(polygons, 40, 40), None, polygons]
    targets = [
        Instances((40, 40), **({} if masks is None else {"gt_masks": masks})) for masks in kinds
    ]
    image, owner = np.array([0, 0, 0, 2, 2]), np.array([2, 0, 2, 1, 0])
    boxes = boxes_near(polygons[owner.tolist()].polygons, generator)
    expected = [
        kinds[i][[o]].crop_and_resize(box[None], 14)
        for i, o, box in zip(image, owner, boxes, strict=True)
    ]
    assert all(mask.any() for mask in expected)
    assert torch.equal(
        mask_targets(targets, image, owner, boxes, 14, torch.device(device)).cpu(),
        torch.cat(expected),
    )
