"""From a batch's feature maps to an R-CNN's losses or detections."""

import torch
from detectron2.modeling import GeneralizedRCNN
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.proposal_generator import RPN, StandardRPNHead
from detectron2.modeling.roi_heads import (
    FastRCNNConvFCHead,
    FastRCNNOutputLayers,
    MaskRCNNConvUpsampleHead,
    Res5ROIHeads,
    StandardROIHeads,
)
from detectron2.structures import Instances
from torch import Tensor, nn

from ..heads.roi_heads import GNConvFCHead, GNMaskHead, GNRes5ROIHeads
from ..heads.roi_hooks import OUR_HOOKS
from .box_loss import BOX_LOSSES
from .feature_maps import FeatureMaps
from .matching import Objects
from .roi_heads import detect, region_losses, sample_regions
from .rpn import AnchorPredictions
from .sampling import Generators

# Exact types, since a subclass may do anything.
_KNOWN = {
    "rpn_head": (StandardRPNHead,),
    "anchor_generator": (DefaultAnchorGenerator,),
    "box_head": (FastRCNNConvFCHead, GNConvFCHead),
    "res5": (nn.Sequential,),
    "box_predictor": (FastRCNNOutputLayers,),
    "mask_head": (MaskRCNNConvUpsampleHead, GNMaskHead),
    **dict.fromkeys(("pooler", "box_pooler", "mask_pooler"), (ROIPooler,)),
}


def has_known_heads(model: GeneralizedRCNN) -> bool:
    """Whether ``losses`` and ``detections`` do all that the heads' own forward passes would."""
    rpn, heads = model.proposal_generator, model.roi_heads
    if type(rpn) is not RPN or type(heads) not in (StandardROIHeads, Res5ROIHeads, GNRes5ROIHeads):
        return False
    parts = dict([*rpn.named_children(), *heads.named_children()])
    if any(type(part) not in _KNOWN.get(name, ()) for name, part in parts.items()):
        return False
    passed_over = [
        rpn,
        heads,
        *(part for name, part in parts.items() if "pooler" in name or "mask" in name),
    ]
    hooks = [
        hook
        for part in passed_over
        for hook in (*part._forward_pre_hooks.values(), *part._forward_hooks.values())
    ]
    settings = vars(heads) | vars(heads.box_predictor)
    return (
        set(hooks) <= OUR_HOOKS
        and isinstance(rpn.rpn_head.conv, nn.Conv2d)  # A second 3x3 conv would see the padding.
        and type(rpn.anchor_matcher) is type(heads.proposal_matcher) is Matcher
        and {rpn.box_reg_loss_type, settings["box_reg_loss_type"]} <= set(BOX_LOSSES)
        and settings.get("mask_pooler", True) is not None
        and not any(
            settings.get(name) for name in ("train_on_pred_boxes", "use_fed_loss", "use_sigmoid_ce")
        )
    )


def losses(
    model: GeneralizedRCNN,
    maps: FeatureMaps,
    targets: list[Instances],
    generators: Generators,
    each_alone: bool,
) -> dict[str, Tensor]:
    # All that needs no answer from the device comes before the proposals, whose NMS waits for it.
    anchors = AnchorPredictions(model.proposal_generator, maps)
    objects = Objects.of(targets, anchors.device)
    matched, labels = anchors.labels(objects)
    proposals = anchors.proposals()
    of_anchors = anchors.losses(objects, matched, labels, generators)
    # detectron2 raises an error here, for which it has to wait.
    of_anchors["loss_rpn_loc"] = of_anchors["loss_rpn_loc"].masked_fill(
        proposals.diverged, torch.nan
    )
    del anchors, matched, labels
    regions = sample_regions(model.roi_heads, proposals, objects, generators)
    return region_losses(model.roi_heads, maps, regions, objects, targets, each_alone) | of_anchors


def detections(model: GeneralizedRCNN, maps: FeatureMaps) -> list[Instances]:
    proposals = AnchorPredictions(model.proposal_generator, maps).proposals()
    return detect(model.roi_heads, maps, proposals.instances(maps.images.image_sizes))
