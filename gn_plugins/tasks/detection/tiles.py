"""Finds the objects of a large image in overlapping tiles, and merges what the tiles found."""

import math
from collections import defaultdict
from collections.abc import Callable
from itertools import product

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import transforms as T
from detectron2.structures import BitMasks, Boxes, Instances, pairwise_iou
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms.v2.functional import pil_to_tensor, resize, to_pil_image

from ...data.records import Sample

# From samples to their detections on the CPU, scaled to each sample's height and width.
Detector = Callable[[list[Sample]], list[Instances]]

_OVERLAP = 1 / 3
_MASK_SIDE = 56
# A box that ends within this share of a tile's side from its border is taken to be cut by it.
_BORDER_MARGIN = 0.02
_SAME_OBJECT_IOU = 0.5


def tiles_of(height: int, width: int, side: int) -> Tensor:
    """Returns evenly spread tiles that cover an image, row by row, as XYXY of shape (N, 4)."""
    corners = product(_tile_starts(height, side), _tile_starts(width, side))
    return torch.tensor([(x, y, min(x + side, width), min(y + side, height)) for y, x in corners])


def _tile_starts(length: int, side: int) -> np.ndarray:
    last = max(length - side, 0)
    count = math.ceil(last / (side * (1 - _OVERLAP))) + 1
    return np.linspace(0, last, count).round().astype(int)


def resize_image(image: Tensor, size: list[int]) -> Tensor:
    """Resizes a uint8 image of shape (3, H, W) with Pillow, as the mappers and the exports do."""
    return pil_to_tensor(resize(to_pil_image(image), size))


def detect_in_tiles(cfg: CfgNode, detect: Detector, image: Tensor, batch: int) -> Instances:
    """Runs a detector on the tiles of one image. Each is resized as a whole image would be.

    Args:
        cfg: gives the side of a tile and the test size.
        detect: the detector.
        image: uint8, of shape (3, H, W).
        batch: how many tiles to run at a time.

    Returns:
        Each object once, by falling score, in the pixels of ``image``. Masks are ``box_masks``.
    """
    _, height, width = image.shape
    side = cfg.INPUT.TILE
    resized_side, _ = T.ResizeShortestEdge.get_output_shape(
        side, side, cfg.INPUT.MIN_SIZE_TEST or side, cfg.INPUT.MAX_SIZE_TEST
    )
    tiles = tiles_of(height, width, side)
    found = []
    for group in tiles.split(batch):
        samples = [_crop_tile(image, tile, resized_side / side) for tile in group]
        for instances, tile in zip(detect(samples), group, strict=True):
            found.append(_to_image_coordinates(instances, tile, (height, width)))
    return _merge_tiles(found, tiles)


def _crop_tile(image: Tensor, tile: Tensor, scale: float) -> Sample:
    x0, y0, x1, y1 = tile
    pixels = image[:, y0:y1, x0:x1]
    size = [max(round(side * scale), 1) for side in pixels.shape[1:]]
    return Sample(image=resize_image(pixels, size).contiguous(), height=size[0], width=size[1])


def _to_image_coordinates(found: Instances, tile: Tensor, size: tuple[int, int]) -> Instances:
    origin = tile[:2]
    scale = (tile[2:] - origin) / torch.tensor(found.image_size[::-1])
    fields = found.get_fields()
    boxes = found.pred_boxes.tensor
    if "pred_masks" in fields:  # The model has pasted them into the tile.
        masks = BitMasks(fields.pop("pred_masks"))
        fields["box_masks"] = masks.crop_and_resize(boxes, _MASK_SIDE).float()
    fields["pred_boxes"] = Boxes(boxes * scale.repeat(2) + origin.repeat(2))
    if "pred_keypoints" in fields:
        found.pred_keypoints[..., :2] = found.pred_keypoints[..., :2] * scale + origin
    fields.pop("pred_keypoint_heatmaps", None)
    return Instances(size, **fields)


def _merge_tiles(found: list[Instances], tiles: Tensor) -> Instances:
    margin = _BORDER_MARGIN * float((tiles[0, 2:] - tiles[0, :2]).max())
    # The image's own border cuts nothing.
    on_border = tiles == torch.cat([tiles[0, :2], tiles[-1, 2:]])
    interiors = tiles + torch.where(on_border, -torch.inf, margin) * torch.tensor([1, 1, -1, -1])
    neighbours = [pairwise_iou(Boxes(t[None]), Boxes(tiles))[0].nonzero()[:, 0] for t in tiles]

    kept = []
    for instances, interior, near in zip(found, interiors, neighbours, strict=True):
        boxes = instances.pred_boxes.tensor
        instances.cut = ~_inside_any(boxes, interior[None])
        # Another tile has a better view of a piece that lies well within it.
        kept.append(instances[~(instances.cut & _inside_any(boxes, interiors[near]))])
    merged = Instances.cat(kept)
    leaders = _choose_leaders(merged, _link_duplicates(kept, tiles, neighbours))
    merged.remove("cut")
    merged = merged[leaders]
    return merged[merged.scores.argsort(descending=True, stable=True)]


def _inside_any(boxes: Tensor, regions: Tensor) -> Tensor:
    within = (boxes[:, None, :2] >= regions[:, :2]) & (boxes[:, None, 2:] <= regions[:, 2:])
    return within.all(dim=2).any(dim=1)


def _link_duplicates(
    found: list[Instances], tiles: Tensor, neighbours: list[Tensor]
) -> dict[int, list[int]]:
    """Returns for each detection those of other tiles that show the same object.

    Two detections do if their boxes agree where the tiles overlap. Their classes must agree too,
    unless one of them is cut. The indices count through all of ``found``.
    """
    starts = np.cumsum([0, *map(len, found)]).tolist()
    links = defaultdict(list)
    for a, near in enumerate(neighbours):
        for b in near[near > a].tolist():
            first = found[a]
            second = found[b]
            low = tiles[[a, b], :2].amax(dim=0).repeat(2)
            high = tiles[[a, b], 2:].amin(dim=0).repeat(2)
            shared = [Boxes(own.pred_boxes.tensor.clamp(low, high)) for own in (first, second)]
            same_class = first.pred_classes[:, None] == second.pred_classes
            compatible = same_class | first.cut[:, None] | second.cut
            pairs = torch.nonzero((pairwise_iou(*shared) > _SAME_OBJECT_IOU) & compatible)
            for i, j in (pairs + torch.tensor([starts[a], starts[b]])).tolist():
                links[i].append(j)
                links[j].append(i)
    return links


def _choose_leaders(found: Instances, links: dict[int, list[int]]) -> list[int]:
    """Returns the detections that stand for their duplicates.

    A leader that is cut grows, in place, to cover its confident pieces.
    """
    scores = found.scores.tolist()
    cut = found.cut.tolist()
    taken = set()
    leaders = []
    for leader in sorted(range(len(scores)), key=lambda index: -scores[index] / (1 + cut[index])):
        if leader in taken:
            continue
        leaders.append(leader)
        taken.add(leader)
        pieces = [leader]
        for piece in pieces:
            for other in links[piece]:
                if other not in taken and cut[leader] and 2 * scores[other] >= scores[leader]:
                    pieces.append(other)
                taken.add(other)
        if len(pieces) > 1:
            _grow(found, leader, pieces)
    return leaders


def _grow(found: Instances, leader: int, pieces: list[int]) -> None:
    starts, ends = found.pred_boxes.tensor[pieces].chunk(2, dim=1)
    start = starts.amin(dim=0)
    end = ends.amax(dim=0)
    found.pred_boxes.tensor[leader] = torch.cat([start, end])
    if found.has("box_masks"):
        # Resamples each piece's mask from its own box to the grown one.
        masks = found.box_masks[pieces, None]
        sides = (ends - starts).clamp(min=1e-3)
        shift = (start + end - starts - ends) / sides
        theta = torch.cat([torch.diag_embed((end - start) / sides), shift[..., None]], dim=2)
        grid = F.affine_grid(theta, masks.shape, align_corners=False)
        found.box_masks[leader] = F.grid_sample(masks, grid, align_corners=False).amax(dim=0)
