"""Faster R-CNN and Mask R-CNN with an FPN or C4, and RetinaNet."""

from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import RetinaNet
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.proposal_generator import RPN
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import nms

from ...modeling.batched.feature_maps import Features, assign_levels
from ...modeling.batched.roi_heads import poolers_of, predict_boxes, shared_transform
from ...tasks.detection.objects import one_for_each_box
from .pixels import resized, size_of

# Boxes (R, 4), scores (R,) and classes (R,), and at the end masks (R, H, W) if the model has them.
Detections = tuple[Tensor, ...]


class DetectorGraph(nn.Module):
    """What detectors share: resizing the image, and scaling the outputs back to its size."""

    input_name = "image"

    def __init__(self, cfg: CfgNode, model: Any) -> None:
        super().__init__()
        self.model = model
        self.bgr = cfg.INPUT.FORMAT == "BGR"
        self.min_size = cfg.INPUT.MIN_SIZE_TEST
        self.max_size = cfg.INPUT.MAX_SIZE_TEST
        self.stretch = cfg.INPUT.STRETCH
        self.both_shapes = cfg.TEST.BOTH_SHAPES and not self.stretch
        self.output_names = ["boxes", "scores", "classes"]
        if cfg.MODEL.MASK_ON:
            self.output_names.append("masks")

    def forward(self, image: Tensor) -> Detections:
        size = torch.stack([size_of(image, 1), size_of(image, 0)])
        input_size = self._input_size(size.double())
        pixels = resized(image, input_size[1], input_size[0])
        outputs, confidence = self._outputs(pixels, input_size, size)
        if not self.both_shapes:
            return outputs
        # A trace cannot skip this pass. For a square image it gets one pixel, and never wins.
        is_other = input_size[0] != input_size[1]
        square = torch.ones_like(input_size) + is_other.long() * (self.min_size - 1)
        stretched = resized(pixels.permute(1, 2, 0), square[1], square[0])
        others, their_confidence = self._outputs(stretched, square, size)
        return _either(outputs, others, is_other & (their_confidence > confidence))

    def _outputs(
        self, pixels: Tensor, input_size: Tensor, size: Tensor
    ) -> tuple[Detections, Tensor]:
        """Finds the objects in ``pixels``, and scales them from ``input_size`` to ``size``.

        Returns:
            The objects, and the sum of the squared scores of all detections.
        """
        features = self.model.backbone(self._prepared(pixels, input_size))
        found, scores, classes = self.detect(features, input_size.float().repeat(2))
        scale = (size.double() / input_size.double()).float()
        boxes = _clipped(found * scale.repeat(2), size.float().repeat(2))
        keep = _larger_than(boxes, 0)
        confidence = (scores[keep] ** 2).sum()
        keep = keep[one_for_each_box(boxes[keep], scores[keep])]
        boxes = boxes[keep]
        classes = classes[keep]
        outputs: Detections = (boxes, scores[keep], classes)
        if "masks" in self.output_names:
            masks = self.masks(features, _with_spare(found[keep]), _with_spare(classes))
            outputs += (_pasted(masks, _with_spare(boxes), size)[:-1],)
        return outputs, confidence

    def detect(self, features: Features, corner: Tensor) -> Detections:
        """Returns boxes, scores and classes. ``corner`` is the input's width and height, twice."""
        raise NotImplementedError

    def masks(self, features: Features, boxes: Tensor, classes: Tensor) -> Tensor:
        """Returns mask probabilities (R, side, side) for ``boxes`` (R, 4) of ``classes`` (R,)."""
        raise NotImplementedError

    def _input_size(self, size: Tensor) -> Tensor:
        """Returns the width and height to which an image of ``size`` is resized."""
        # A tensor, because torch divides a Python number through the divisor's reciprocal.
        square = torch.full_like(size, self.min_size)
        if self.stretch:
            size = square
        elif self.min_size:  # In ResizeShortestEdge's order, so that it rounds alike.
            size = torch.where(size == size.min(), square, square / size.min() * size)
            size = size * (torch.full_like(size, self.max_size) / size.max()).clamp(max=1)
        return (size + 0.5).floor().long().clamp(min=1)

    def _prepared(self, pixels: Tensor, size: Tensor) -> Tensor:
        """Returns the resized image, normalized and padded for the backbone."""
        multiple = max(self.model.backbone.size_divisibility, 1)
        if self.bgr:
            pixels = pixels[[2, 1, 0]]
        pixels = (pixels - self.model.pixel_mean) / self.model.pixel_std
        spare: Any = (multiple - size % multiple) % multiple
        return F.pad(pixels[None], (0, spare[0], 0, spare[1]))


class RCNNGraph(DetectorGraph):
    def detect(self, features: Features, corner: Tensor) -> Detections:
        heads = self.model.roi_heads
        predictor = heads.box_predictor
        proposals = _with_spare(self._proposals(features, corner))
        pooled = _pooled(*poolers_of(heads)[0], features, proposals)
        logits, deltas = predict_boxes(heads, shared_transform(heads, pooled))
        scores = logits.softmax(dim=1)
        boxes = predictor.box2box_transform.apply_deltas(deltas, proposals)
        # Without the spare row and the background.
        rows, classes = (scores[:-1, :-1] > predictor.test_score_thresh).nonzero().unbind(dim=1)
        per_row = predictor.bbox_pred.out_features // 4
        boxes = _clipped(boxes.reshape(-1, 4)[rows * per_row + classes % per_row], corner)
        scores = scores.flatten()[rows * predictor.cls_score.out_features + classes]
        return _nms(
            boxes, scores, classes, predictor.test_nms_thresh, predictor.test_topk_per_image
        )

    def masks(self, features: Features, boxes: Tensor, classes: Tensor) -> Tensor:
        heads = self.model.roi_heads
        pooled = _pooled(*poolers_of(heads)[-1], features, boxes)
        logits = heads.mask_head.layers(shared_transform(heads, pooled))
        per_row = int(logits.shape[1])
        index = torch.arange(logits.shape[0]) * per_row + classes % per_row
        return logits.flatten(0, 1)[index].sigmoid()

    def _proposals(self, features: Features, corner: Tensor) -> Tensor:
        rpn = self.model.proposal_generator
        outputs = rpn.rpn_head([features[name] for name in rpn.in_features])
        boxes, logits, _, levels = _decode_best(rpn, outputs, rpn.pre_nms_topk[False])
        boxes = _clipped(boxes, corner)
        keep = _larger_than(boxes, rpn.min_box_size)
        return _nms(
            boxes[keep], logits[keep], levels[keep], rpn.nms_thresh, rpn.post_nms_topk[False]
        )[0]


class RetinaNetGraph(DetectorGraph):
    def detect(self, features: Features, corner: Tensor) -> Detections:
        model = self.model
        outputs = model.head([features[name] for name in model.head_in_features])
        boxes, logits, classes, _ = _decode_best(model, outputs, model.test_topk_candidates)
        scores = logits.sigmoid()
        keep = (scores > model.test_score_thresh).nonzero()[:, 0]
        return _nms(
            boxes[keep],
            scores[keep],
            classes[keep],
            model.test_nms_thresh,
            model.max_detections_per_image,
        )


def _either(first: Detections, second: Detections, second_wins: Tensor) -> Detections:
    """Returns one of the two, without a branch to trace."""
    is_second = torch.cat([torch.zeros_like(first[1]), torch.ones_like(second[1])])
    keep = (is_second == second_wins.float()).nonzero()[:, 0]
    return tuple(torch.cat(pair)[keep] for pair in zip(first, second, strict=True))


def _with_spare(rows: Tensor) -> Tensor:
    """One more row, since a layer may fail on none. The caller drops its result."""
    return torch.cat([rows, torch.zeros(1, *[4] * (rows.dim() - 1), dtype=rows.dtype)])


def _clipped(boxes: Tensor, corner: Tensor) -> Tensor:
    return torch.minimum(boxes.clamp(min=0), corner)


def _larger_than(boxes: Tensor, side: float) -> Tensor:
    """The indices of the boxes whose width and height both exceed ``side``."""
    return ((boxes[:, 2:] - boxes[:, :2]).min(dim=1)[0] > side).nonzero()[:, 0]


def _nms(boxes: Tensor, scores: Tensor, groups: Tensor, threshold: float, count: int) -> Detections:
    """The ``count`` best boxes that no better one of their group overlaps."""
    offsets = groups.float()[:, None] * (2 * _with_spare(boxes).abs().max() + 1)
    keep = nms(boxes + offsets, scores, threshold)[:count]
    return boxes[keep], scores[keep], groups[keep]


def _decode_best(owner: RPN | RetinaNet, outputs: tuple, count: int) -> list[Tensor]:
    """Decodes the best anchors of each level.

    Args:
        owner: Has the anchors and the box transform.
        outputs: Its head's logits and deltas, each a list with one map (1, C, H, W) for a level.
        count: The most to take from a level.

    Returns:
        Their boxes (R, 4), logits (R,), classes (R,) and levels (R,).
    """
    generator = owner.anchor_generator
    decoded = []
    for level, (cell, logits, deltas) in enumerate(
        zip(generator.cell_anchors, *outputs, strict=True)
    ):
        num_anchors = int(cell.shape[0])
        num_classes = int(logits.shape[1]) // num_anchors
        width = size_of(logits, 3)
        logits = logits.permute(0, 2, 3, 1).flatten()
        # Sorted by index, so that every runtime's NMS meets equal scores in the same order.
        best = logits.topk(size_of(logits, 0).clamp(max=count))[1].sort()[0]
        anchor = best.div(num_classes, rounding_mode="trunc")
        place = anchor.div(num_anchors, rounding_mode="trunc")
        xy = torch.stack([place % width, place.div(width, rounding_mode="trunc")], dim=1).float()
        shifts = (xy + generator.offset) * generator.strides[level]
        anchors = cell[anchor % num_anchors] + shifts.repeat(1, 2)
        deltas = deltas.permute(0, 2, 3, 1).reshape(-1, 4)[anchor]
        boxes = owner.box2box_transform.apply_deltas(deltas, anchors)
        decoded.append((boxes, logits[best], best % num_classes, torch.full_like(best, level)))
    return [torch.cat(column) for column in zip(*decoded, strict=True)]


def _pooled(pooler: ROIPooler, names: list[str], features: Features, boxes: Tensor) -> Tensor:
    """``ROIPooler.forward`` for one image. A trace freezes that ``boxes`` is not empty."""
    rois = F.pad(boxes, (1, 0))
    if len(names) == 1:
        return pooler.level_poolers[0](features[names[0]], rois)
    levels = assign_levels(pooler, boxes)
    members = [(levels == level).nonzero()[:, 0] for level in range(len(names))]
    pooled = [
        align(features[name], rois[rows])
        for align, name, rows in zip(pooler.level_poolers, names, members, strict=True)
    ]
    return torch.cat(pooled)[torch.cat(members).argsort()]


def _pasted(masks: Tensor, boxes: Tensor, size: Tensor) -> Tensor:
    """Masks (R, H, W) in the image: bilinear sampling within each box, as two matrix products."""
    # Windows come in few sizes, because OpenVINO compiles its kernels anew for each.
    needed = boxes[:, 2:] - boxes[:, :2] + 2
    sides = torch.minimum((2 ** needed.log2().ceil()).round().long(), size)
    starts = torch.minimum(boxes[:, :2].floor().long(), size - sides)
    steps = masks.shape[-1] / (boxes[:, 2:] - boxes[:, :2]).clamp(min=1e-6)
    firsts = (starts.float() + 0.5 - boxes[:, :2]) * steps - 0.5
    windows = torch.cat([sides, starts, size - starts - sides], dim=1)
    return torch.jit.script(_paste_each)(masks, firsts, steps, windows)


def _paste_each(masks: Tensor, firsts: Tensor, steps: Tensor, windows: Tensor) -> Tensor:
    """A window is a width and a height, and the margins at the left, top, right and bottom."""
    cells = torch.arange(masks.shape[-1]).float()
    pasted = []
    for index in range(masks.shape[0]):
        window = windows[index]
        first = firsts[index]
        step = steps[index]
        columns = first[0] + step[0] * torch.arange(int(window[0])).float()
        rows = first[1] + step[1] * torch.arange(int(window[1])).float()
        across = (1 - (cells[:, None] - columns).abs()).clamp(min=0)
        down = (1 - (rows[:, None] - cells).abs()).clamp(min=0)
        margins = [int(window[2]), int(window[4]), int(window[3]), int(window[5])]
        inside = (down @ masks[index] @ across >= 0.5).to(torch.uint8)
        pasted.append(torch.constant_pad_nd(inside, margins))
    return torch.stack(pasted).to(torch.bool)
