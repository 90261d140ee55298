"""Finds the objects of a large image in overlapping tiles, and joins what the tiles found."""

import math
from collections import defaultdict
from collections.abc import Callable
from itertools import product

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import transforms as T
from detectron2.structures import Boxes, Instances, pairwise_iou
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from ...data.records import Sample

# From samples to their detections in the model's input pixels, with each mask as large as its box.
Detector = Callable[[list[Sample]], list[Instances]]

_OVERLAP = 1 / 3
# A box that ends within this share of a tile's side from its border is taken to be cut by it.
_NEAR_THE_BORDER = 0.02
_SAME_OBJECT = 0.5


def tiles_of(height: int, width: int, side: int) -> Tensor:
    """The corners of evenly spread tiles, row by row."""

    def spans(length: int) -> list[tuple[int, int]]:
        count = math.ceil(max(length - side, 0) / (side * (1 - _OVERLAP))) + 1
        starts = np.linspace(0, max(length - side, 0), count).round().astype(int).tolist()
        return [(start, min(start + side, length)) for start in starts]

    return torch.tensor(
        [(x0, y0, x1, y1) for (y0, y1), (x0, x1) in product(spans(height), spans(width))]
    )


def detect_in_tiles(cfg: CfgNode, detect: Detector, image: Tensor, batch: int) -> Instances:
    """In the pixels of ``image``. Each tile is resized as a whole image would be."""
    size, side = (image.shape[1], image.shape[2]), cfg.INPUT.TILE
    tiles = tiles_of(*size, side)
    scale = (
        T.ResizeShortestEdge.get_output_shape(
            side, side, cfg.INPUT.MIN_SIZE_TEST or side, cfg.INPUT.MAX_SIZE_TEST
        )[0]
        / side
    )
    found: list[Instances] = []
    for group in tiles.split(batch):
        results = detect([_sample(image, tile.tolist(), scale) for tile in group])
        found += [
            _placed(own.to("cpu"), tile, size) for own, tile in zip(results, group, strict=True)
        ]
    return merge(found, tiles, size)


def merge(found: list[Instances], tiles: Tensor, size: tuple[int, int]) -> Instances:
    """Each object once. ``found`` is each tile's detections, in the image's pixels."""
    margin = _NEAR_THE_BORDER * float((tiles[0, 2:] - tiles[0, :2]).max())
    # The image's own border cuts nothing.
    outer = tiles == torch.tensor([0, 0, size[1], size[0]])
    interiors = tiles + torch.where(outer, -torch.inf, margin) * torch.tensor([1, 1, -1, -1])
    neighbours = [
        pairwise_iou(Boxes(tile[None]), Boxes(tiles))[0].nonzero()[:, 0] for tile in tiles
    ]
    kept = []
    for own, interior, near in zip(found, interiors, neighbours, strict=True):
        own.cut = ~_inside(own.pred_boxes.tensor, interior[None])
        # Another tile has a better view of a piece that lies well within it.
        kept.append(own[~(own.cut & _inside(own.pred_boxes.tensor, interiors[near]))])
    joined = Instances.cat(kept)
    leaders = _join(joined, _links(kept, tiles, neighbours))
    joined.remove("cut")
    return joined[leaders[joined.scores[leaders].argsort(descending=True, stable=True)]]


def _sample(image: Tensor, tile: list[int], scale: float) -> Sample:
    x0, y0, x1, y1 = tile
    width, height = (max(round(side * scale), 1) for side in (x1 - x0, y1 - y0))
    picture = Image.fromarray(image[:, y0:y1, x0:x1].permute(1, 2, 0).numpy())
    pixels = np.array(picture.resize((width, height), Image.Resampling.BILINEAR))
    return {
        "image": torch.from_numpy(pixels).permute(2, 0, 1).contiguous(),
        "height": height,
        "width": width,
    }


def _placed(found: Instances, tile: Tensor, size: tuple[int, int]) -> Instances:
    scale, placed = (
        (tile[2:] - tile[:2]) / torch.tensor(found.image_size[::-1]),
        Instances(size, **found.get_fields()),
    )
    placed.pred_boxes = Boxes(found.pred_boxes.tensor * scale.repeat(2) + tile[:2].repeat(2))
    if placed.has("pred_keypoints"):
        placed.pred_keypoints[..., :2] = placed.pred_keypoints[..., :2] * scale + tile[:2]
    if placed.has("pred_keypoint_heatmaps"):
        placed.remove("pred_keypoint_heatmaps")
    return placed


def _inside(boxes: Tensor, regions: Tensor) -> Tensor:
    """Whether each box lies within any of the regions."""
    within = (boxes[:, None, :2] >= regions[:, :2]) & (boxes[:, None, 2:] <= regions[:, 2:])
    return within.all(dim=2).any(dim=1)


def _links(found: list[Instances], tiles: Tensor, neighbours: list[Tensor]) -> dict[int, list[int]]:
    """Two tiles show one object if its boxes agree where the tiles overlap. A piece may have any class."""
    starts, links = np.cumsum([0, *map(len, found)]).tolist(), defaultdict(list)
    for a, near in enumerate(neighbours):
        for b in near[near > a].tolist():
            first, second = found[a], found[b]
            low, high = (
                tiles[[a, b], :2].amax(dim=0).repeat(2),
                tiles[[a, b], 2:].amin(dim=0).repeat(2),
            )
            shared = [Boxes(own.pred_boxes.tensor.clamp(low, high)) for own in (first, second)]
            may = (
                (first.pred_classes[:, None] == second.pred_classes)
                | first.cut[:, None]
                | second.cut
            )
            for i, j in ((pairwise_iou(*shared) > _SAME_OBJECT) & may).nonzero().tolist():
                links[starts[a] + i].append(starts[b] + j)
                links[starts[b] + j].append(starts[a] + i)
    return links


def _join(found: Instances, links: dict[int, list[int]]) -> Tensor:
    """The detections that stand for the others. One that is cut grows to cover its sure pieces."""
    scores, cut, taken, leaders = found.scores.tolist(), found.cut.tolist(), set(), []
    for leader in sorted(range(len(scores)), key=lambda index: -scores[index] / (1 + cut[index])):
        if leader in taken:
            continue
        leaders.append(leader)
        taken.add(leader)
        pieces = [leader]
        for piece in pieces:
            others = [other for other in links.get(piece, ()) if other not in taken]
            taken.update(others)
            pieces += [
                other for other in others if cut[leader] and 2 * scores[other] >= scores[leader]
            ]
        if len(pieces) > 1:
            _grow(found, leader, pieces)
    return torch.tensor(leaders, dtype=torch.int64)


def _grow(found: Instances, leader: int, pieces: list[int]) -> None:
    boxes = found.pred_boxes.tensor[pieces]
    whole = torch.cat([boxes[:, :2].amin(dim=0), boxes[:, 2:].amax(dim=0)])
    found.pred_boxes.tensor[leader] = whole
    if found.has("pred_masks"):
        masks, sides = found.pred_masks[pieces], (boxes[:, 2:] - boxes[:, :2]).clamp(min=1e-3)
        shift = (whole[:2] + whole[2:] - boxes[:, :2] - boxes[:, 2:]) / sides
        theta = torch.cat(
            [torch.diag_embed((whole[2:] - whole[:2]) / sides), shift[..., None]], dim=2
        )
        grid = F.affine_grid(theta, list(masks.shape), align_corners=False)
        found.pred_masks[leader] = F.grid_sample(masks, grid, align_corners=False).amax(dim=0)
