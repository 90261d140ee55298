"""detectron2's ROIPooler over maps in which each image has its own border."""

import numpy as np
import torch
from detectron2.modeling.poolers import ROIPooler, assign_boxes_to_levels
from detectron2.structures import Boxes
from torch import Tensor

from ...transfer import upload

# For each level, FeatureMaps.for_pooling's maps.
Pyramid = list[tuple[Tensor, ...]]


def levels_of(pooler: ROIPooler, boxes: Tensor) -> Tensor:
    limits = (pooler.min_level, pooler.max_level, pooler.canonical_box_size, pooler.canonical_level)
    return assign_boxes_to_levels([Boxes(boxes)], *limits)


def pool(
    pooler: ROIPooler, pyramid: Pyramid, boxes: Tensor, image: np.ndarray, level: np.ndarray
) -> Tensor:
    """Each box's features. Its ``image`` and ``level`` are given on the host, so nothing waits here."""
    parts = len(pyramid[0])
    source, place = level * parts + image % parts, image // parts
    order = np.argsort(source, kind="stable")
    forth, back, places = upload(np.stack([order, np.argsort(order), place[order]]), boxes.device)
    rois = torch.cat([places[:, None].to(boxes.dtype), boxes[forth]], dim=1)
    shares = iter(rois.split(np.bincount(source, minlength=len(pyramid) * parts).tolist()))
    pooled = [
        align(part, next(shares))
        for align, maps in zip(pooler.level_poolers, pyramid, strict=True)
        for part in maps
    ]
    if len(pooled) == 1:
        return pooled[0]
    joined = torch.cat(pooled)
    del pooled
    return joined.index_select(0, back)
