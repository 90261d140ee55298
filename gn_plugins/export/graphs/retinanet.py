"""RetinaNet."""

from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import RetinaNet
from torch import Tensor

from ...modeling.meta_arch.retinanet import GNRetinaNet
from .detector import DetectorGraph, decoded_best, nms_within


class RetinaNetGraph(DetectorGraph):
    @staticmethod
    def fits(cfg: CfgNode, model: Any) -> bool:
        return type(model) in (RetinaNet, GNRetinaNet)

    def detect(self, features: dict[str, Tensor], corner: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        model = self.model
        outputs = zip(*model.head([features[name] for name in model.head_in_features]), strict=True)
        levels = [
            decoded_best(model, level, own, model.test_topk_candidates)
            for level, own in enumerate(outputs)
        ]
        boxes, logits, classes = (torch.cat(column) for column in zip(*levels, strict=True))
        sure = (logits.sigmoid() > model.test_score_thresh).nonzero()[:, 0]
        boxes, scores, classes = boxes[sure], logits[sure].sigmoid(), classes[sure]
        keep = nms_within(
            boxes, scores, classes, model.test_nms_thresh, model.max_detections_per_image
        )
        return boxes[keep], scores[keep], classes[keep]
