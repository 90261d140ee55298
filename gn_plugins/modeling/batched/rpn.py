"""detectron2's RPN over a batch, leaving out the anchors that lie in an image's padding."""

from dataclasses import dataclass

import numpy as np
import torch
from detectron2.layers import batched_nms, cat
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import Boxes, Instances
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from ...ops.extents import outside
from ...transfer import upload
from .box_loss import box_loss_of
from .feature_maps import FeatureMaps, Size
from .matching import Objects, match
from .sampling import Generators, sample
from .statistics import log_anchors


@dataclass
class Proposals:
    """Each image's boxes by falling score. The valid ones come first."""

    boxes: Tensor  # (N, P, 4)
    valid: Tensor  # (N, P)
    # Whether any of the best anchors' boxes or scores was not finite.
    diverged: Tensor

    def instances(self, image_sizes: list[Size]) -> list[Instances]:
        rows = zip(image_sizes, self.boxes, self.valid.sum(dim=1).tolist(), strict=True)
        return [Instances(size, proposal_boxes=Boxes(boxes[:count])) for size, boxes, count in rows]


class AnchorPredictions:
    """The RPN head's output for the anchors of all levels, in one row for each image."""

    def __init__(self, rpn: RPN, maps: FeatureMaps) -> None:
        self.rpn, levels = rpn, [maps.levels[name] for name in rpn.in_features]
        self.device = levels[0].device
        anchors = [boxes.tensor for boxes in rpn.anchor_generator(levels)]
        self.anchors, self.counts = cat(anchors), [len(level) for level in anchors]
        logits, deltas = rpn.rpn_head(levels)
        self.logits = cat([level.permute(0, 2, 3, 1).flatten(1) for level in logits], dim=1)
        self.deltas = cat(
            [level.permute(0, 2, 3, 1).reshape(len(level), -1, 4) for level in deltas], dim=1
        )
        self.corners = upload(
            [[size[::-1]] for size in maps.images.image_sizes], self.device, torch.float32
        )
        self.inside = None
        if maps.extents is not None:
            extents = upload([maps.sizes(name) for name in rpn.in_features], self.device)
            cells = [outside(e, x).flatten(1) for e, x in zip(extents, levels, strict=True)]
            self.inside = ~cat(cells, dim=1).repeat_interleave(logits[0].shape[1], dim=1)

    def labels(self, objects: Objects) -> tuple[Tensor, Tensor]:
        """Each anchor's best object, and 1, 0 or -1 for positive, negative or ignored."""
        anchors, margin = (
            self.anchors.expand(len(self.logits), -1, -1),
            self.rpn.anchor_boundary_thresh,
        )
        matched, labels = match(self.rpn.anchor_matcher, objects, anchors, self.inside)
        if margin >= 0:
            crossing = (anchors[..., :2] < -margin) | (anchors[..., 2:] >= self.corners + margin)
            labels.masked_fill_(crossing.any(dim=2), -1)
        return matched, labels

    def losses(
        self, objects: Objects, matched: Tensor, labels: Tensor, generators: Generators
    ) -> dict[str, Tensor]:
        rpn = self.rpn
        chosen = sample(
            labels == 1, labels == 0, rpn.batch_size_per_image, rpn.positive_fraction, generators
        )
        log_anchors(chosen)
        image, index = (rows[: sum(chosen.positives)] for rows in (chosen.image, chosen.index))
        box_loss = box_loss_of(
            rpn, self.anchors[index], objects.boxes[image, matched[image, index]]
        )
        logits, wanted = self.logits[chosen.image, chosen.index], labels[chosen.image, chosen.index]
        sums = {
            "loss_rpn_cls": F.binary_cross_entropy_with_logits(
                logits, wanted.float(), reduction="sum"
            ),
            "loss_rpn_loc": box_loss(self.deltas[image, index]).sum(),
        }
        anchors = rpn.batch_size_per_image * len(labels)
        return {
            name: total * (rpn.loss_weight.get(name, 1.0) / anchors) for name, total in sums.items()
        }

    @torch.no_grad()
    def proposals(self) -> Proposals:
        rpn = self.rpn
        logits = (
            self.logits
            if self.inside is None
            else torch.where(self.inside, self.logits, -torch.inf)
        )
        best = [
            level.argsort(dim=1, descending=True, stable=True)[:, : rpn.pre_nms_topk[rpn.training]]
            for level in logits.split(self.counts, dim=1)
        ]
        starts = [np.arange(len(best)), np.cumsum(self.counts) - self.counts]
        levels, offsets = upload(
            np.repeat(starts, [len(rows[0]) for rows in best], axis=1), self.device
        )
        index = cat(best, dim=1) + offsets
        scores = logits.gather(1, index).float()
        deltas = self.deltas.gather(1, index[..., None].expand(-1, -1, 4)).flatten(0, 1)
        boxes = rpn.box2box_transform.apply_deltas(deltas, self.anchors[index.flatten()]).view(
            len(index), -1, 4
        )

        # The padding's scores are not finite either, but they are no sign of divergence.
        valid = (boxes.sum(dim=2) + scores).isfinite()
        diverged = (~valid if self.inside is None else self.inside.gather(1, index) & ~valid).any()
        boxes = boxes.clamp_(min=0).minimum(self.corners.repeat(1, 1, 2))
        valid &= (boxes[..., 2:] - boxes[..., :2] > rpn.min_box_size).all(dim=2)
        # Taking the others out would wait for the device. Empty and last, they suppress nothing.
        boxes, scores = (
            torch.where(valid[..., None], boxes, 0),
            torch.where(valid, scores, -torch.inf),
        )
        kept = [
            batched_nms(own, own_scores, levels, rpn.nms_thresh)[: rpn.post_nms_topk[rpn.training]]
            for own, own_scores in zip(boxes, scores, strict=True)
        ]
        index = pad_sequence(kept, batch_first=True, padding_value=-1)
        image = torch.arange(len(kept), device=self.device)[:, None]
        return Proposals(boxes[image, index], valid[image, index] & (index >= 0), diverged)
