"""detectron2's ``Matcher`` and ``subsample_labels`` for all the images of a batch at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from detectron2.layers import cat
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.proposal_generator import RPN
from detectron2.modeling.roi_heads import ROIHeads
from detectron2.structures import Instances
from detectron2.utils.memory import retry_if_cuda_oom
from torch import Tensor

from ...transfer import upload

# Overlaps are worked out for this many pairs at a time, or for one image.
_PAIRS = 2**24

# One for each image. None is torch's global generator.
Generators = Sequence[torch.Generator | None]


class GroundTruth:
    """A batch's objects on the device, padded with empty boxes to one count G of at least 1.

    Attributes:
        boxes: (N, G, 4).
        classes: (N, G).
        valid: (N, G), false in the padding.
        counts: The number of objects in each image.
    """

    def __init__(self, targets: list[Instances], device: torch.device) -> None:
        self.counts = [len(target) for target in targets]
        # Each row is a box, its class and a 1, so that one upload takes all.
        rows = targets[0].gt_boxes.tensor.new_zeros(len(targets), max(*self.counts, 1), 6)
        for padded, target in zip(rows, targets, strict=True):
            objects = padded[: len(target)]
            objects[:, :4] = target.gt_boxes.tensor
            objects[:, 4] = target.gt_classes
            objects[:, 5] = 1
        rows = upload(rows, device)
        self.boxes = rows[..., :4]
        self.classes = rows[..., 4].long()
        self.valid = rows[..., 5] > 0


def match(
    matcher: Matcher, gt: GroundTruth, boxes: Tensor, valid: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Matches boxes with the objects of their image.

    Args:
        matcher: Gives the IoU thresholds and their labels.
        gt: The objects.
        boxes: (N, A, 4).
        valid: (N, A), or None if all boxes are. The others are labelled -1.

    Returns:
        The index of each box's best object, and its label: 1, 0 or -1 for positive, negative or
        ignored. Both have shape (N, A).
    """
    step = max(_PAIRS // max(gt.boxes.shape[1] * boxes.shape[1], 1), 1)
    results = []
    for start in range(0, len(boxes), step):
        part = slice(start, start + step)
        most = max(*gt.counts[part], 1)
        part_valid = None if valid is None else valid[part]
        result = retry_if_cuda_oom(_match)(
            matcher, gt.boxes[part, :most], gt.valid[part, :most], boxes[part], part_valid
        )
        results.append([tensor.to(boxes.device) for tensor in result])
    matched, labels = map(cat, zip(*results, strict=True))
    if valid is not None:
        labels.masked_fill_(~valid, -1)
    return matched, labels


def _match(
    matcher: Matcher, gt_boxes: Tensor, gt_valid: Tensor, boxes: Tensor, valid: Tensor | None
) -> tuple[Tensor, Tensor]:
    overlaps = iou(gt_boxes[:, :, None], boxes[:, None])
    best, matched = overlaps.max(dim=1)
    labels = torch.full_like(matched, matcher.labels[0], dtype=torch.int8)
    for label, threshold in zip(matcher.labels[1:], matcher.thresholds[1:], strict=False):
        labels.masked_fill_(best >= threshold, label)
    if matcher.allow_low_quality_matches:
        if valid is not None:
            overlaps.masked_fill_(~valid[:, None], -1)
        highest = torch.where(gt_valid, overlaps.amax(dim=2), torch.inf)
        labels.masked_fill_((overlaps == highest[..., None]).any(dim=1), 1)
    return matched, labels


def iou(first: Tensor, second: Tensor) -> Tensor:
    """Returns the IoU (*) of boxes (*, 4), with ``pairwise_iou``'s bits and fewer temporaries."""
    shared = _overlap(first, second, 0).mul_(_overlap(first, second, 1))
    union = (_area(first) + _area(second)).sub_(shared)
    return shared.div_(union.clamp_(min=torch.finfo(shared.dtype).tiny))


def _overlap(first: Tensor, second: Tensor, axis: int) -> Tensor:
    end = torch.minimum(first[..., axis + 2], second[..., axis + 2])
    return end.sub_(torch.maximum(first[..., axis], second[..., axis])).clamp_(min=0)


def _area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


@dataclass
class Sample:
    """The chosen candidates: every image's positives, and then every image's negatives."""

    image: Tensor
    index: Tensor
    # For each image, how many were chosen.
    positives: list[int]
    negatives: list[int]


def subsample(
    positive: Tensor, negative: Tensor, head: RPN | ROIHeads, generators: Generators
) -> Sample:
    """Draws each image's candidates for training. Waits for the device once.

    Args:
        positive: A mask (N, A) of the foreground candidates.
        negative: A mask (N, A) of the background candidates.
        head: Says how many to choose for an image, and what share may be positive.
        generators: Each image's source of random numbers.
    """
    count = head.batch_size_per_image
    flags = torch.stack([positive, negative])
    num_pos, num_neg = flags.sum(dim=2).tolist()
    # A candidate is chosen by its rank among all the flags that are set.
    pos_ranks = []
    neg_ranks = []
    for image, generator in enumerate(generators):
        shuffled = partial(torch.randperm, generator=generator, device=flags.device)
        pos = shuffled(num_pos[image])[: int(count * head.positive_fraction)]
        neg = shuffled(num_neg[image])[: count - len(pos)]
        pos_ranks.append(pos + sum(num_pos[:image]))
        neg_ranks.append(neg + sum(num_pos + num_neg[:image]))
    ranks = torch.cat(pos_ranks + neg_ranks)
    places = torch.searchsorted(flags.flatten().cumsum(0), ranks, right=True)
    images, candidates = positive.shape
    return Sample(
        image=places // candidates % images,
        index=places % candidates,
        positives=[len(pos) for pos in pos_ranks],
        negatives=[len(neg) for neg in neg_ranks],
    )
