"""detectron2's RPN over a batch, leaving out the anchors that lie in an image's padding."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec, batched_nms, cat, ciou_loss, diou_loss
from detectron2.modeling import PROPOSAL_GENERATOR_REGISTRY
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.proposal_generator import RPN, StandardRPNHead
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from detectron2.structures import Boxes, ImageList, Instances
from fvcore.nn import giou_loss, smooth_l1_loss
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from ...ops.extents import outside
from ...transfer import upload
from .feature_maps import Features, PaddedImages
from .matching import Generators, GroundTruth, match, subsample
from .statistics import log_anchors

_IOU_LOSSES = {"giou": giou_loss, "diou": diou_loss, "ciou": ciou_loss}
BOX_LOSSES = {"smooth_l1", *_IOU_LOSSES}
# How far a side may move, as a share of the box. Most such boxes are still positives.
_JITTER = 0.25


def box_regression_loss(
    head: RPN | FastRCNNOutputLayers, boxes: Tensor, gt_boxes: Tensor
) -> Callable[[Tensor], Tensor]:
    """Returns a function from predicted deltas (R, 4) to each box's loss (R,).

    Call this before starting the layers that predict them: ``get_deltas`` waits for the device.

    Args:
        head: Its settings choose the loss.
        boxes: (R, 4), the anchors or proposals.
        gt_boxes: (R, 4), their objects.
    """
    transform = head.box2box_transform
    if head.box_reg_loss_type != "smooth_l1":
        iou_loss = _IOU_LOSSES[head.box_reg_loss_type]
        return lambda deltas: iou_loss(transform.apply_deltas(deltas, boxes), gt_boxes)
    gt_deltas = transform.get_deltas(boxes, gt_boxes)
    return lambda deltas: smooth_l1_loss(deltas, gt_deltas, head.smooth_l1_beta).sum(dim=1)


@PROPOSAL_GENERATOR_REGISTRY.register()
class GNRPN(RPN):
    """detectron2's ``RPN``, which also takes ``PaddedImages`` and can add jittered true boxes.

    Args:
        jittered_boxes: How many randomly moved copies of each true box join the proposals in
            training. The box head then has boxes to refine from the first step on, and for objects
            that the RPN still misses.
    """

    @configurable
    def __init__(self, *, jittered_boxes: int = 0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.jittered_boxes = jittered_boxes

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        options = {"jittered_boxes": cfg.MODEL.ROI_HEADS.JITTERED_BOXES}
        return super().from_config(cfg, input_shape) | options

    @property
    def takes_batches(self) -> bool:
        """Whether it may be given ``PaddedImages``. Either way, its results are the same."""
        parts = (self, self.rpn_head, self.anchor_generator, self.anchor_matcher)
        return (
            tuple(map(type, parts)) == (GNRPN, StandardRPNHead, DefaultAnchorGenerator, Matcher)
            and isinstance(self.rpn_head.conv, nn.Conv2d)  # A second conv would see the padding.
            and self.box_reg_loss_type in BOX_LOSSES
        )

    def forward(
        self, images: ImageList, features: Features, gt_instances: Any = None
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        if not isinstance(images, PaddedImages):
            generators: Generators = [None] * len(images)
            proposals, losses = super().forward(images, features, gt_instances)
        elif self.training:
            generators = images.generators
            predictions = _AnchorPredictions(self, images, features)
            proposals, losses = predictions.proposals_and_losses(gt_instances)
        else:
            return _AnchorPredictions(self, images, features).proposals()[0], {}
        if self.training and self.jittered_boxes:
            proposals = list(map(self._with_jittered_boxes, proposals, gt_instances, generators))
        return proposals, losses

    def _with_jittered_boxes(
        self, proposals: Instances, target: Instances, generator: torch.Generator | None
    ) -> Instances:
        logits = proposals.objectness_logits
        boxes = upload(target.gt_boxes.tensor, logits.device)
        boxes = boxes.repeat_interleave(self.jittered_boxes, dim=0)
        sides = (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
        boxes += sides * torch.empty_like(boxes).uniform_(-_JITTER, _JITTER, generator=generator)
        return Instances(
            proposals.image_size,
            proposal_boxes=Boxes(torch.cat([proposals.proposal_boxes.tensor, boxes])),
            objectness_logits=F.pad(logits, (0, len(boxes))),
        )


class _AnchorPredictions:
    """Runs the RPN's head, and holds its output for the anchors of all levels.

    Attributes:
        anchors: (A, 4).
        logits: (N, A).
        deltas: (N, A, 4).
        inside: (N, A), false for anchors in an image's padding. None if there is no padding.
    """

    def __init__(self, rpn: RPN, images: PaddedImages, features: Features) -> None:
        self.rpn = rpn
        self.images = images
        levels = [features[name] for name in rpn.in_features]
        self.device = levels[0].device
        anchors = rpn.anchor_generator(levels)
        self.anchors = cat([level.tensor for level in anchors])
        self.counts = [len(level) for level in anchors]
        logits, deltas = rpn.rpn_head(levels)
        self.logits = _flatten_levels(logits)
        self.deltas = _flatten_levels(deltas).unflatten(1, (-1, 4))
        # (N, 1, 2): each image's width and height.
        sizes = [[size[::-1]] for size in images.image_sizes]
        self.corners = upload(sizes, self.device, torch.float32)
        self.inside = None
        if images.extents:
            extents = upload([images.extents[name] for name in rpn.in_features], self.device)
            padding = _flatten_levels(map(outside, extents, levels))
            self.inside = ~padding.repeat_interleave(logits[0].shape[1], dim=1)

    def proposals_and_losses(
        self, targets: list[Instances]
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        """Returns the RPN's proposals, and its two losses as means over the images."""
        rpn = self.rpn
        gt = GroundTruth(targets, self.device)
        anchors = self.anchors.expand(len(self.logits), -1, -1)
        matched, labels = match(rpn.anchor_matcher, gt, anchors, self.inside)
        margin = rpn.anchor_boundary_thresh
        if margin >= 0:
            crossing = (anchors[..., :2] < -margin) | (anchors[..., 2:] >= self.corners + margin)
            labels.masked_fill_(crossing.any(dim=2), -1)
        # NMS waits for the device, so all that needs no answer from it is started before.
        proposals, diverged = self.proposals()

        chosen = subsample(labels == 1, labels == 0, rpn, self.images.generators)
        log_anchors(chosen)
        num_pos = sum(chosen.positives)
        image = chosen.image[:num_pos]
        index = chosen.index[:num_pos]
        gt_boxes = gt.boxes[image, matched[image, index]]
        box_loss = box_regression_loss(rpn, self.anchors[index], gt_boxes)
        rows = (chosen.image, chosen.index)
        losses = {
            "loss_rpn_cls": F.binary_cross_entropy_with_logits(
                self.logits[rows], labels[rows].float(), reduction="sum"
            ),
            "loss_rpn_loc": box_loss(self.deltas[image, index]).sum(),
        }
        normalizer = rpn.batch_size_per_image * len(labels)
        for name in losses:
            losses[name] = losses[name] * (rpn.loss_weight.get(name, 1.0) / normalizer)
        # detectron2 raises an error here, for which it has to wait.
        losses["loss_rpn_loc"].masked_fill_(diverged, torch.nan)
        return proposals, losses

    @torch.no_grad()
    def proposals(self) -> tuple[list[Instances], Tensor]:
        """detectron2's ``find_top_rpn_proposals``: the best anchors of each level, then NMS.

        Also returns whether any of those anchors' boxes or scores was not finite.
        """
        rpn = self.rpn
        logits = self.logits
        if self.inside is not None:
            logits = torch.where(self.inside, logits, -torch.inf)
        best = [
            level.argsort(dim=1, descending=True, stable=True)[:, : rpn.pre_nms_topk[rpn.training]]
            for level in logits.split(self.counts, dim=1)
        ]
        # Each level's number and first anchor, repeated for each of its best anchors.
        starts = [np.arange(len(best)), np.cumsum(self.counts) - self.counts]
        repeats = [level.shape[1] for level in best]
        levels, offsets = upload(np.repeat(starts, repeats, axis=1), self.device)
        index = cat(best, dim=1) + offsets
        image = torch.arange(len(index), device=self.device)[:, None]
        scores = logits[image, index].float()
        deltas = self.deltas[image, index]
        boxes = rpn.box2box_transform.apply_deltas(
            deltas.flatten(0, 1), self.anchors[index.flatten()]
        ).view_as(deltas)

        valid = (boxes.sum(dim=2) + scores).isfinite()
        diverged = ~valid
        if self.inside is not None:
            # The padding's scores are not finite either, but they are no sign of divergence.
            diverged &= self.inside[image, index]
        boxes = boxes.clamp_(min=0).minimum(self.corners.repeat(1, 1, 2))
        valid &= (boxes[..., 2:] - boxes[..., :2] > rpn.min_box_size).all(dim=2)
        # Taking the others out would wait for the device. Empty and last, they suppress nothing.
        boxes = torch.where(valid[..., None], boxes, 0)
        scores = torch.where(valid, scores, -torch.inf)
        kept = [
            batched_nms(*candidates, levels, rpn.nms_thresh)[: rpn.post_nms_topk[rpn.training]]
            for candidates in zip(boxes, scores, strict=True)
        ]
        index = pad_sequence(kept, batch_first=True, padding_value=-1)
        # NMS has just waited for the device, so reading these costs little.
        counts = (valid[image, index] & (index >= 0)).sum(dim=1).tolist()
        rows = zip(
            self.images.image_sizes, boxes[image, index], scores[image, index], counts, strict=True
        )
        proposals = [
            Instances(size, proposal_boxes=Boxes(own[:count]), objectness_logits=logits[:count])
            for size, own, logits, count in rows
        ]
        return proposals, diverged.any()


def _flatten_levels(levels: Iterable[Tensor]) -> Tensor:
    """From maps (N, C, H, W) to one row for each image, in the order level, H, W, C."""
    return cat([level.permute(0, 2, 3, 1).flatten(1) for level in levels], dim=1)
