"""What our R-CNNs do around detectron2's ``forward`` of any RoI heads. Batches need none of it."""

import torch
from detectron2.structures import BitMasks, Boxes, Instances
from torch import Tensor, nn

from ..ops.masked import stats_dtype
from .batched.feature_maps import PaddedImages
from .convs import adopt_convs


def pool_in_full_precision(roi_heads: nn.Module) -> None:
    """Makes ``roi_heads`` pool from features in at least fp32.

    RoIAlign casts the boxes to the features' dtype, and bf16 would move them by up to 4 pixels.
    """
    roi_heads.register_forward_pre_hook(_features_for_pooling)


def _features_for_pooling(_: nn.Module, args: tuple) -> tuple:
    if len(args) < 2 or isinstance(args[0], PaddedImages):
        return args
    # Contiguous here, or each pooler would make its own copy.
    features = {
        name: level.to(stats_dtype(level), memory_format=torch.contiguous_format)
        for name, level in args[1].items()
    }
    return args[0], features, *args[2:]


def allow_missing_masks(mask_head: nn.Module) -> None:
    """Lets ``mask_head`` train on objects whose ``gt_has_mask`` is false, and on no objects."""
    adopt_convs(mask_head, standardize=False)
    mask_head.register_forward_pre_hook(_masked_rois)
    mask_head.register_forward_hook(_without_stand_in)


def _masked_rois(head: nn.Module, args: tuple) -> tuple:
    if len(args) != 2 or not head.training:
        return args
    features, images = args
    if any(rois.has("gt_has_mask") for rois in images):
        keep = [_has_mask(rois) for rois in images]
        images = [rois[kept] for rois, kept in zip(images, keep, strict=True)]
        if isinstance(features, Tensor):
            features = features[torch.cat(keep)]
    # A head that pools its own features, as PointRend's does, needs an RoI to name its losses.
    if isinstance(features, dict) and not any(map(len, images)):
        images = [_stand_in(images[0]), *images[1:]]
    return features, images


def _has_mask(rois: Instances) -> Tensor:
    if rois.has("gt_has_mask"):
        return rois.gt_has_mask
    return torch.ones_like(rois.gt_classes, dtype=torch.bool)


def _stand_in(empty: Instances) -> Instances:
    height, width = empty.image_size
    boxes = Boxes(empty.proposal_boxes.tensor.new_tensor([[0, 0, width, height]]))
    return Instances(
        empty.image_size,
        proposal_boxes=boxes,
        gt_boxes=boxes,
        gt_classes=empty.gt_classes.new_zeros(1),
        gt_masks=BitMasks(boxes.tensor.new_zeros(1, height, width)),
        is_stand_in=[True],
    )


def _without_stand_in(head: nn.Module, args: tuple, losses: dict[str, Tensor]) -> dict[str, Tensor]:
    if len(args) == 2 and head.training and args[1][0].has("is_stand_in"):
        return {name: loss * 0 for name, loss in losses.items()}
    return losses
