"""What our versions of detectron2's meta-architectures share."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from torch import Tensor, nn

from ...errors import InputError
from ..backbones.traits import guard
from ..batched.roi_heads import NO_IOU_SCORES
from ..builders import with_our_builders
from ..memory_policy import MemoryPolicy
from ..norm_settings import check_norm_settings
from ..norms import has_batch_statistics
from ..regroup import regroup
from ..roi_guards import allow_missing_masks, pool_in_full_precision

# One dict for each image, as detectron2's models take them.
Inputs = list[dict[str, Any]]
Losses = dict[str, Tensor]


def mean_losses(losses: list[Losses]) -> Losses:
    """Returns the mean of each loss over the images."""
    return {name: torch.stack([image[name] for image in losses]).mean() for name in losses[0]}


def adapt_to_config(model: Any, cfg: CfgNode) -> None:
    """Has the parts of others obey our keys too. The backbone's guard is shown the samples."""
    guard(cfg, model.backbone)
    regroup(model, cfg)
    if hasattr(model.backbone, "key_guard"):
        model.register_forward_pre_hook(model.backbone.key_guard.note_samples)


class GNModel:
    """A mixin that builds a meta-architecture from our parts, and applies ``MODEL.GN`` to others.

    Args:
        ignore_padding: Whether the training loss is the mean of the losses that the images would
            have on their own. Trainable BN needs the whole batch, and so overrides it.
        memory_policy: What the backward pass recomputes, and the layout of the maps.
        jittered_boxes: If above 0, training is refused unless the RPN adds jittered boxes.
        iou_scores: Whether training is refused unless the RoI heads learn IoU scores.
        adapt: Called with the model once it has its parts.
    """

    @configurable
    def __init__(
        self: Any,
        *,
        ignore_padding: bool = True,
        memory_policy: MemoryPolicy = MemoryPolicy(),
        jittered_boxes: int = 0,
        iou_scores: bool = False,
        adapt: Callable[[nn.Module], None] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if adapt:
            adapt(self)
        self.ignore_padding = ignore_padding
        self.memory_policy = memory_policy.suited_to(self)
        heads = getattr(self, "roi_heads", None)
        if heads is not None:
            pool_in_full_precision(heads)
            if getattr(heads, "mask_on", False):
                allow_missing_masks(heads.mask_head)
        # Raised by a training step and not here, since such a model can still predict.
        self.refusal = ""
        if iou_scores and not getattr(heads, "iou_scores", False):
            self.refusal = NO_IOU_SCORES
        rpn = getattr(self, "proposal_generator", None)
        if jittered_boxes and not getattr(rpn, "jittered_boxes", 0):
            self.refusal = "MODEL.ROI_HEADS.JITTERED_BOXES needs an R-CNN with GNRPN. Set it to 0."
        self._inspect_layers()

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        cfg = with_our_builders(cfg)
        check_norm_settings(cfg)
        return super().from_config(cfg) | {  # type: ignore[misc]
            "ignore_padding": cfg.MODEL.GN.IGNORE_PADDING,
            "memory_policy": MemoryPolicy.from_config(cfg),
            "jittered_boxes": cfg.MODEL.ROI_HEADS.JITTERED_BOXES,
            "iou_scores": cfg.MODEL.ROI_HEADS.IOU_SCORES,
            "adapt": partial(adapt_to_config, cfg=cfg),
        }

    def train(self, mode: bool = True) -> Any:
        # Layers may have been swapped since, and looking is too slow for every step.
        self._inspect_layers()
        return super().train(mode)  # type: ignore[misc]

    def _inspect_layers(self: Any) -> None:
        self.trains_alone = self.ignore_padding and not has_batch_statistics(self)

    def _require_settings_obeyed(self) -> None:
        if self.refusal:
            raise InputError(self.refusal)
