"""The objects that a user gets of the detections: each box once, with its best class.

COCO's protocol rewards every likely class of a box, so only its scores and files keep them all.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import nms

from ...data.records import Annotation
from ..fonts import keyed

SAME_BOX_IOU = 0.7


def one_for_each_box(boxes: Tensor, scores: Tensor) -> Tensor:
    """Returns the indexes to keep of XYXY ``boxes`` (N, 4), by falling score."""
    return nms(boxes, scores, SAME_BOX_IOU)


def objects_among(
    detections: Sequence[Annotation], threshold: float = -math.inf
) -> list[Annotation]:
    """Applies that rule to one image's detections that score ``threshold`` or more."""
    sure = [item for item in detections if item["score"] >= threshold]
    scores = torch.tensor([item["score"] for item in sure], dtype=torch.float32)
    kept = one_for_each_box(torch.from_numpy(corners_of(sure)), scores)
    return [sure[index] for index in kept.tolist()]


def corners_of(objects: Sequence[Annotation]) -> np.ndarray:
    """Returns the objects' boxes as XYXY, of shape (N, 4)."""
    boxes = np.array([item["bbox"] for item in objects], np.float32).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    return boxes


def count_classes(objects: Iterable[Annotation]) -> Counter[int]:
    """Returns how many of the objects each label has."""
    return Counter(item["category_id"] for item in objects)


def in_words(counts: Counter[int], classes: Sequence[str]) -> str:
    """Returns such counts as in "3 cat, 1 dog"."""
    names = keyed(classes)
    return ", ".join(f"{count} {names[label]}" for label, count in counts.most_common())
