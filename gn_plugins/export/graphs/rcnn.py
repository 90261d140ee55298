"""Faster and Mask R-CNN, with an FPN or C4."""

from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import GeneralizedRCNN
from detectron2.modeling.proposal_generator import RPN
from detectron2.modeling.roi_heads import Res5ROIHeads, StandardROIHeads
from torch import Tensor
from torch.nn import functional as F

from ...modeling import GNGeneralizedRCNN
from ...modeling.heads.roi_heads import GNRes5ROIHeads
from .detector import DetectorGraph, clipped, decoded_best, nms_within, with_spare


class RCNNGraph(DetectorGraph):
    @staticmethod
    def fits(cfg: CfgNode, model: Any) -> bool:
        return (
            type(model) in (GeneralizedRCNN, GNGeneralizedRCNN)
            and type(model.proposal_generator) is RPN
            and type(model.roi_heads) in (StandardROIHeads, Res5ROIHeads, GNRes5ROIHeads)
            and not cfg.MODEL.KEYPOINT_ON
        )

    def detect(self, features: dict[str, Tensor], corner: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        heads, proposals = self.model.roi_heads, with_spare(self._proposals(features, corner))
        if isinstance(heads, Res5ROIHeads):
            hidden = self._res5(features, proposals).mean(dim=[2, 3])
        else:
            hidden = heads.box_head(
                _pooled(heads.box_pooler, heads.box_in_features, features, proposals)
            )
        predictor = heads.box_predictor
        logits, deltas = predictor(hidden)
        scores = logits.softmax(dim=1)
        boxes = predictor.box2box_transform.apply_deltas(deltas, proposals)
        rows, classes = (scores[:-1, :-1] > predictor.test_score_thresh).nonzero().unbind(dim=1)
        kinds = predictor.bbox_pred.out_features // 4
        boxes = clipped(boxes.reshape(-1, 4)[rows * kinds + classes % kinds], corner)
        scores = scores.flatten()[rows * predictor.cls_score.out_features + classes]
        keep = nms_within(
            boxes, scores, classes, predictor.test_nms_thresh, predictor.test_topk_per_image
        )
        return boxes[keep], scores[keep], classes[keep]

    def masks(self, features: dict[str, Tensor], boxes: Tensor, classes: Tensor) -> Tensor:
        heads = self.model.roi_heads
        if isinstance(heads, Res5ROIHeads):
            logits = heads.mask_head.layers(self._res5(features, boxes))
        else:
            logits = heads.mask_head.layers(
                _pooled(heads.mask_pooler, heads.mask_in_features, features, boxes)
            )
        kinds = int(logits.shape[1])
        return logits.flatten(0, 1)[
            torch.arange(logits.shape[0]) * kinds + classes % kinds
        ].sigmoid()

    def _proposals(self, features: dict[str, Tensor], corner: Tensor) -> Tensor:
        rpn = self.model.proposal_generator
        outputs = zip(*rpn.rpn_head([features[name] for name in rpn.in_features]), strict=True)
        levels = [
            decoded_best(rpn, level, own, rpn.pre_nms_topk[False])
            for level, own in enumerate(outputs)
        ]
        boxes, logits = (
            clipped(torch.cat([own[0] for own in levels]), corner),
            torch.cat([own[1] for own in levels]),
        )
        groups = torch.cat([own[2] + level for level, own in enumerate(levels)])
        large = ((boxes[:, 2:] - boxes[:, :2]).min(dim=1)[0] > rpn.min_box_size).nonzero()[:, 0]
        boxes = boxes[large]
        return boxes[
            nms_within(
                boxes, logits[large], groups[large], rpn.nms_thresh, rpn.post_nms_topk[False]
            )
        ]

    def _res5(self, features: dict[str, Tensor], boxes: Tensor) -> Tensor:
        heads = self.model.roi_heads
        return heads.res5(_pooled(heads.pooler, heads.in_features, features, boxes))


def _pooled(pooler: Any, names: list[str], features: dict[str, Tensor], boxes: Tensor) -> Tensor:
    rois = F.pad(boxes, (1, 0))
    if len(names) == 1:
        return pooler.level_poolers[0](features[names[0]], rois)
    # detectron2's own function has a branch for empty boxes, which a trace would freeze.
    sides = ((boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])).sqrt()
    levels = (pooler.canonical_level + (sides / pooler.canonical_box_size + 1e-8).log2()).floor()
    levels = levels.clamp(pooler.min_level, pooler.max_level).long() - pooler.min_level
    members = [(levels == level).nonzero()[:, 0] for level in range(len(names))]
    parts = zip(pooler.level_poolers, names, members, strict=True)
    return torch.cat([align(features[name], rois[own]) for align, name, own in parts])[
        torch.cat(members).argsort()
    ]
