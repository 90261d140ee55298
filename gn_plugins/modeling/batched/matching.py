"""detectron2's Matcher for all the images of a batch at once."""

from dataclasses import dataclass

import torch
from detectron2.modeling.matcher import Matcher
from detectron2.structures import Instances
from detectron2.utils.memory import retry_if_cuda_oom
from torch import Tensor

from ...transfer import upload

# Overlaps are worked out for this many pairs at a time, or for one image.
_PAIRS = 2**24


@dataclass
class Objects:
    """A batch's ground truth, padded with empty boxes to one count of at least 1."""

    boxes: Tensor  # (N, G, 4)
    classes: Tensor  # (N, G)
    real: Tensor  # (N, G)
    counts: list[int]

    @classmethod
    def of(cls, targets: list[Instances], device: torch.device) -> "Objects":
        counts = [len(target) for target in targets]
        # Each row is a box, its class, and a 1.
        rows = targets[0].gt_boxes.tensor.new_zeros(len(targets), max(*counts, 1), 6)
        for own, target, count in zip(rows, targets, counts, strict=True):
            own[:count, :4], own[:count, 4], own[:count, 5] = (
                target.gt_boxes.tensor,
                target.gt_classes,
                1,
            )
        rows = upload(rows, device)
        return cls(rows[..., :4], rows[..., 4].long(), rows[..., 5] > 0, counts)


def match(
    matcher: Matcher, objects: Objects, boxes: Tensor, valid: Tensor | None
) -> tuple[Tensor, Tensor]:
    """For ``boxes`` (N, A, 4), each one's best object and its label. Those not ``valid`` are labelled -1."""
    images, results = max(_PAIRS // max(objects.boxes.shape[1] * boxes.shape[1], 1), 1), []
    for start in range(0, len(boxes), images):
        part = slice(start, start + images)
        most = max(*objects.counts[part], 1)
        own = (objects.boxes[part, :most], objects.real[part, :most], boxes[part])
        result = retry_if_cuda_oom(_match)(matcher, *own, None if valid is None else valid[part])
        results.append([tensor.to(boxes.device) for tensor in result])
    matched, labels = (
        results[0] if len(results) == 1 else map(torch.cat, zip(*results, strict=True))
    )
    return matched, labels if valid is None else labels.masked_fill_(~valid, -1)


def _match(
    matcher: Matcher, objects: Tensor, real: Tensor, boxes: Tensor, valid: Tensor | None
) -> tuple[Tensor, Tensor]:
    overlaps = _overlaps(objects[:, :, None], boxes[:, None])
    best, matched = overlaps.max(dim=1)
    labels = torch.full_like(matched, matcher.labels[0], dtype=torch.int8)
    for label, threshold in zip(matcher.labels[1:], matcher.thresholds[1:], strict=False):
        labels.masked_fill_(best >= threshold, label)
    if matcher.allow_low_quality_matches:
        if valid is not None:
            overlaps.masked_fill_(~valid[:, None], -1)
        highest = torch.where(real, overlaps.amax(dim=2), torch.inf)
        labels.masked_fill_((overlaps == highest[..., None]).any(dim=1), 1)
    return matched, labels


def _overlaps(first: Tensor, second: Tensor) -> Tensor:
    """IoU, with the bits of detectron2's pairwise_iou."""
    shared, height = (
        torch.minimum(first[..., axis + 2], second[..., axis + 2])
        .sub_(torch.maximum(first[..., axis], second[..., axis]))
        .clamp_(min=0)
        for axis in (0, 1)
    )
    shared *= height
    del height
    areas = [
        (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])
        for boxes in (first, second)
    ]
    return shared.div_(
        (areas[0] + areas[1]).sub_(shared).clamp_(min=torch.finfo(shared.dtype).tiny)
    )
