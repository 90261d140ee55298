"""The one rule for which detections a user gets: each box once, with its best class.

COCO's protocol rewards every likely class of a box, so only its scores and files keep them all.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.ops import nms

from ...data.records import Annotation

SAME_BOX_IOU = 0.7


def one_for_each_box(boxes: Tensor, scores: Tensor) -> Tensor:
    """Returns the indexes to keep of XYXY ``boxes`` (N, 4), by falling score."""
    return nms(boxes, scores, SAME_BOX_IOU)


def objects_among(
    detections: Sequence[Annotation], threshold: float = -math.inf
) -> list[Annotation]:
    """Applies that rule to one image's detections that score ``threshold`` or more."""
    sure = [item for item in detections if item["score"] >= threshold]
    boxes = torch.tensor([item["bbox"] for item in sure], dtype=torch.float32).reshape(-1, 4)
    scores = torch.tensor([item["score"] for item in sure], dtype=torch.float32)
    boxes[:, 2:] += boxes[:, :2]
    return [sure[index] for index in one_for_each_box(boxes, scores).tolist()]
