"""Hooks that our R-CNNs put on their own RoI heads, whichever those are."""

from typing import Any

import torch
from detectron2.modeling import GeneralizedRCNN
from torch import Tensor, nn

from ...errors import InputError


def pool_in_full_precision(model: GeneralizedRCNN) -> None:
    """RoIAlign casts box coordinates to the features' dtype, and bf16 would move them by up to 4 pixels."""
    model.roi_heads.register_forward_pre_hook(_features_for_pooling)


def _features_for_pooling(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    if len(args) < 2:
        return args
    # Contiguous here, or each pooler would make its own copy.
    features = {
        name: level.to(
            torch.promote_types(level.dtype, torch.float32), memory_format=torch.contiguous_format
        )
        for name, level in args[1].items()
    }
    return args[0], features, *args[2:]


def skip_unmasked_objects(model: GeneralizedRCNN) -> None:
    """Keep objects whose ``gt_has_mask`` is false out of the mask loss."""
    if getattr(model.roi_heads, "mask_on", False):
        model.roi_heads.mask_head.register_forward_pre_hook(_drop_unmasked)


def _drop_unmasked(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    images = args[1] if len(args) == 2 else []
    if not any(rois.has("gt_has_mask") for rois in images):
        return args
    features = args[0]
    if not isinstance(features, Tensor):
        raise InputError("This mask head pools its own features, so every object needs a mask.")
    keep = [
        rois.gt_has_mask
        if rois.has("gt_has_mask")
        else features.new_ones(len(rois), dtype=torch.bool)
        for rois in images
    ]
    return features[torch.cat(keep)], [rois[kept] for rois, kept in zip(images, keep, strict=True)]


# The batched heads do the work of these themselves.
OUR_HOOKS = {_features_for_pooling, _drop_unmasked}
