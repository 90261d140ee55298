"""The diagnostics that detectron2's heads put in the EventStorage, on one step in twenty.

Reading them makes the host wait for the device, and detectron2's writers run only that often.
"""

from statistics import fmean

import torch
from detectron2.modeling.roi_heads.fast_rcnn import _log_classification_stats
from detectron2.utils.events import get_event_storage
from torch import Tensor

from .matching import Sample

LOG_PERIOD = 20


def log_anchors(chosen: Sample) -> None:
    if _is_due():
        _put(
            "rpn", num_pos_anchors=fmean(chosen.positives), num_neg_anchors=fmean(chosen.negatives)
        )


def log_classes(chosen: Sample, scores: Tensor, classes: Tensor) -> None:
    if not _is_due():
        return
    _put("roi_head", num_fg_samples=fmean(chosen.positives), num_bg_samples=fmean(chosen.negatives))
    _log_classification_stats(scores, classes)


def log_masks(logits: Tensor, gt_masks: Tensor, vis_period: int) -> None:
    storage = get_event_storage()
    if vis_period > 0 and storage.iter % vis_period == 0:
        for index, pair in enumerate(torch.cat([logits.sigmoid(), gt_masks], dim=2)):
            name = f"Left: mask prediction;   Right: mask GT ({index})"
            storage.put_image(name, pair.detach().expand(3, -1, -1))
    if _is_due():
        wrong = (logits > 0) != gt_masks
        _put(
            "mask_rcnn",
            accuracy=1 - wrong.float().mean(),
            false_positive=(wrong & ~gt_masks).sum() / (~gt_masks).sum().clamp(min=1),
            false_negative=(wrong & gt_masks).sum() / gt_masks.sum().clamp(min=1),
        )


def _is_due() -> bool:
    return (get_event_storage().iter + 1) % LOG_PERIOD == 0


def _put(prefix: str, **values: Tensor | float) -> None:
    for name, value in values.items():
        get_event_storage().put_scalar(f"{prefix}/{name}", float(value), smoothing_hint=False)
