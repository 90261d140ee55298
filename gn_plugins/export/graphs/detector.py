"""What the detectors' graphs share: their input, their anchors, NMS and their output."""

from typing import Any

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import nms

from .pixels import resized, size_of


class DetectorGraph(nn.Module):
    input_name = "image"

    def __init__(self, cfg: CfgNode, model: Any) -> None:
        super().__init__()
        self.model, self.bgr = model, cfg.INPUT.FORMAT == "BGR"
        self.short, self.long = cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST
        self.stretch = cfg.INPUT.STRETCH
        self.both_shapes = cfg.TEST.BOTH_SHAPES and not self.stretch
        self.output_names = ["boxes", "scores", "classes", *["masks"] * cfg.MODEL.MASK_ON]

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        size = torch.stack([size_of(image, 1), size_of(image, 0)])
        own = self._input_size(size.double())
        pixels = resized(image, own[1], own[0])
        outputs = self._outputs(pixels, own, size)
        if not self.both_shapes:
            return outputs
        square = torch.full_like(own, self.short)
        stretched = resized(pixels.permute(1, 2, 0), square[1], square[0])
        return _more_confident(outputs, self._outputs(stretched, square, size))

    def _outputs(self, pixels: Tensor, own: Tensor, size: Tensor) -> tuple[Tensor, ...]:
        """Returns the detections in ``pixels``, scaled from the size ``own`` to ``size``."""
        features = self.model.backbone(self._prepared(pixels, own))
        found, scores, classes = self.detect(features, own.float().repeat(2))
        boxes = clipped(found * (size.double() / own.double()).float().repeat(2), size.float().repeat(2))
        keep = ((boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])).nonzero()[:, 0]
        boxes, scores, classes = boxes[keep], scores[keep], classes[keep]
        if "masks" not in self.output_names:
            return boxes, scores, classes
        masks = self.masks(features, with_spare(found[keep]), with_spare(classes))
        return boxes, scores, classes, _pasted(masks, with_spare(boxes), size)[:-1]

    def detect(self, features: dict[str, Tensor], corner: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Boxes, scores and classes. ``corner`` is the width and height of the resized image, twice."""
        raise NotImplementedError

    def masks(self, features: dict[str, Tensor], boxes: Tensor, classes: Tensor) -> Tensor:
        raise NotImplementedError

    def _input_size(self, size: Tensor) -> Tensor:
        """Returns the width and height to which an image of ``size`` is resized."""
        if self.stretch:
            size = torch.full_like(size, self.short)
        elif self.short:  # In ResizeShortestEdge's order, so that it rounds alike.
            size = torch.where(
                size == size.min(), torch.full_like(size, self.short), self.short / size.min() * size
            )
            size = size * (self.long / size.max()).clamp(max=1)
        return (size + 0.5).floor().long().clamp(min=1)

    def _prepared(self, pixels: Tensor, size: Tensor) -> Tensor:
        """Returns the resized image, normalized and padded for the backbone."""
        multiple = max(self.model.backbone.size_divisibility, 1)
        pixels = ((pixels[[2, 1, 0]] if self.bgr else pixels) - self.model.pixel_mean) / self.model.pixel_std
        spare: Any = (multiple - size % multiple) % multiple
        return F.pad(pixels[None], (0, spare[0], 0, spare[1]))


def _more_confident(first: tuple[Tensor, ...], second: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Returns the outputs with the larger sum of squared scores, without a branch to trace."""
    second_wins = (second[1] ** 2).sum() > (first[1] ** 2).sum()
    is_second = torch.cat([torch.zeros_like(first[1]), torch.ones_like(second[1])])
    keep = (is_second == second_wins.float()).nonzero()[:, 0]
    return tuple(torch.cat(pair)[keep] for pair in zip(first, second, strict=True))


def with_spare(rows: Tensor) -> Tensor:
    """One more row, since a layer may fail on none. The caller drops its result."""
    return torch.cat([rows, torch.zeros(1, *[4] * (rows.dim() - 1), dtype=rows.dtype)])


def clipped(boxes: Tensor, corner: Tensor) -> Tensor:
    return torch.minimum(boxes.clamp(min=0), corner)


def best(scores: Tensor, count: int) -> Tensor:
    """In their own order, so that every runtime's NMS meets equal scores in the same turn."""
    return scores.topk(size_of(scores, 0).clamp(max=count))[1].sort()[0]  # type: ignore[arg-type]


def nms_within(boxes: Tensor, scores: Tensor, groups: Tensor, threshold: float, count: int) -> Tensor:
    """The ``count`` best that no better box of their group overlaps."""
    apart = groups.float()[:, None] * (2 * with_spare(boxes).abs().max() + 1)
    return nms(boxes + apart, scores, threshold)[:count]


def decoded_best(
    owner: Any, level: int, outputs: tuple[Any, ...], count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The boxes, logits and classes of a level's best anchors. ``owner`` is an RPN or a RetinaNet."""
    generator, (logits, deltas) = owner.anchor_generator, outputs
    cell = list(generator.cell_anchors)[level]
    kinds, classes = int(cell.shape[0]), int(logits.shape[1]) // int(cell.shape[0])
    width, flat = size_of(logits, 3), logits.permute(0, 2, 3, 1).flatten()
    top = best(flat, count)
    anchor = top.div(classes, rounding_mode="trunc")
    place = anchor.div(kinds, rounding_mode="trunc")
    shifts = torch.stack([place % width, place.div(width, rounding_mode="trunc")], dim=1).float()
    anchors = cell[anchor % kinds] + ((shifts + generator.offset) * generator.strides[level]).repeat(1, 2)
    own = deltas.permute(0, 2, 3, 1).reshape(-1, 4)[anchor]
    return owner.box2box_transform.apply_deltas(own, anchors), flat[top], top % classes


def _pasted(masks: Tensor, boxes: Tensor, size: Tensor) -> Tensor:
    """Bilinear sampling as two matrix products, only within each box."""
    starts = torch.minimum(boxes[:, :2].floor().long(), size - 1)
    ends = torch.maximum(boxes[:, 2:].ceil().long(), starts + 1)
    steps = masks.shape[-1] / (boxes[:, 2:] - boxes[:, :2]).clamp(min=1e-6)
    firsts = (starts.float() + 0.5 - boxes[:, :2]) * steps - 0.5
    windows = torch.cat([ends - starts, starts, size - ends], dim=1)
    return torch.jit.script(_paste_each)(masks, firsts, steps, windows)


def _paste_each(masks: Tensor, firsts: Tensor, steps: Tensor, windows: Tensor) -> Tensor:
    """A window is a width and a height, and the margins at the left, top, right and bottom."""
    cells, pasted = torch.arange(masks.shape[-1]).float(), []
    for index in range(masks.shape[0]):
        window, first, step = windows[index], firsts[index], steps[index]
        columns = first[0] + step[0] * torch.arange(int(window[0])).float()
        rows = first[1] + step[1] * torch.arange(int(window[1])).float()
        across, down = (
            (1 - (cells[:, None] - columns).abs()).clamp(min=0),
            (1 - (rows[:, None] - cells).abs()).clamp(min=0),
        )
        margins = [int(window[2]), int(window[4]), int(window[3]), int(window[5])]
        pasted.append(torch.constant_pad_nd((down @ masks[index] @ across >= 0.5).to(torch.uint8), margins))
    return torch.stack(pasted).to(torch.bool)
