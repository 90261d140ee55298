"""detectron2's StandardROIHeads and Res5ROIHeads over a batch."""

from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_HEADS_REGISTRY
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.roi_heads import (
    FastRCNNConvFCHead,
    FastRCNNOutputLayers,
    MaskRCNNConvUpsampleHead,
    Res5ROIHeads,
    ROIHeads,
    StandardROIHeads,
)
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from ...errors import InputError
from ...ops.masked import stats_dtype
from ...transfer import upload
from ..backbones.resnet import build_stage
from ..builders import OTHER_LOSSES
from ..convs import NormedConv2d
from ..heads import GNConvFCHead, GNMaskHead
from ..memory_policy import MemoryPolicy
from .feature_maps import Features, PaddedImages, assign_levels, pool
from .mask_targets import mask_targets
from .matching import Generators, GroundTruth, Sample, iou, match, subsample
from .rpn import BOX_LOSSES, box_regression_loss
from .statistics import log_classes, log_masks

_PIECES = 4
NO_IOU_SCORES = (
    "MODEL.ROI_HEADS.IOU_SCORES needs GNStandardROIHeads or GNRes5ROIHeads, with the standard box "
    "and mask heads and losses, and without keypoints. Set it to False."
)


class BatchedHeads(ROIHeads):
    """A mixin for RoI heads that also take ``PaddedImages``, and whose scores can learn the IoU.

    Args:
        iou_scores: Whether a class's score learns the IoU of the predicted box, in place of 1.
    """

    @configurable
    def __init__(self, *, iou_scores: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.iou_scores = iou_scores

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        options = {"iou_scores": cfg.MODEL.ROI_HEADS.IOU_SCORES}
        return super().from_config(cfg, input_shape) | options

    @property
    def takes_batches(self) -> bool:
        """Whether they may be given ``PaddedImages``. Either way, their results are the same."""
        parts = (self, self.proposal_matcher, *self.children())
        options = vars(self) | vars(self.box_predictor)
        return (
            set(map(type, parts)) <= _STANDARD_PARTS
            and options["box_reg_loss_type"] in BOX_LOSSES
            and not any(map(options.get, OTHER_LOSSES))
        )

    def forward(
        self, images: ImageList, features: Features, proposals: list[Instances], targets: Any = None
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        if not isinstance(images, PaddedImages):
            # Under autocast, detectron2's own inference would round the scores to bf16.
            is_mixed = torch.is_autocast_enabled(images.device.type)
            if not (self.iou_scores if self.training else is_mixed and self.takes_batches):
                return super().forward(images, features, proposals, targets)
            if not self.takes_batches:
                raise InputError(NO_IOU_SCORES)
            images = PaddedImages(images.tensor, images.image_sizes)
        if self.training:
            return [], _losses(self, images, features, proposals, targets)
        return _detect(self, images, features, proposals), {}


@ROI_HEADS_REGISTRY.register()
class GNStandardROIHeads(BatchedHeads, StandardROIHeads):
    """detectron2's ``StandardROIHeads``, with batches and IoU scores."""


@ROI_HEADS_REGISTRY.register()
class GNRes5ROIHeads(BatchedHeads, Res5ROIHeads):
    """The C4 head: res5 runs on each RoI, so GN takes its statistics per RoI."""

    @configurable
    def __init__(self, *, memory_policy: MemoryPolicy = MemoryPolicy(), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.memory_policy = memory_policy.suited_to(self)
        self.in_pieces = memory_policy.suited_to(self.res5).recompute == "all"

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        return super().from_config(cfg, input_shape) | {
            "memory_policy": MemoryPolicy.from_config(cfg)
        }

    def _shared_roi_transform(self, features: list[Tensor], boxes: list[Boxes]) -> Tensor:
        return self.transform(self.pooler(features, boxes))

    def transform(self, pooled: Tensor) -> Tensor:
        """Runs res5 on pooled features of shape (RoIs, C, size, size)."""
        pooled = self.memory_policy.arrange(pooled)
        if not (self.in_pieces and self.training):
            return self.res5(pooled)
        # The backward pass then brings back one piece's activations at a time.
        return torch.cat([self.res5(piece) for piece in pooled.chunk(_PIECES)])

    @classmethod
    def _build_res5_block(cls, cfg: CfgNode) -> tuple[nn.Sequential, int]:
        blocks = build_stage(cfg, 5)
        last = getattr(blocks[-1], "conv3", None)
        if isinstance(last, NormedConv2d):
            # The backward pass starts here, so forgetting this output would not lower the peak.
            last.cheap = False
        return nn.Sequential(*blocks), blocks[-1].out_channels


# The parts whose work the functions below do or batch. A subclass of one may do anything else.
_STANDARD_PARTS = {
    GNStandardROIHeads,
    GNRes5ROIHeads,
    Matcher,
    ROIPooler,
    nn.Sequential,
    FastRCNNConvFCHead,
    GNConvFCHead,
    FastRCNNOutputLayers,
    MaskRCNNConvUpsampleHead,
    GNMaskHead,
}


def _losses(
    heads: BatchedHeads,
    images: PaddedImages,
    levels: Features,
    proposals: list[Instances],
    targets: list[Instances],
) -> dict[str, Tensor]:
    """Samples RoIs, runs the box and mask heads on them, and returns their losses."""
    device = images.device
    gt = GroundTruth(targets, device)
    chosen, boxes, classes, matched = _sample_rois(heads, proposals, gt, images.generators)
    num_pos = sum(chosen.positives)
    poolers = poolers_of(heads)
    image = np.repeat(np.tile(np.arange(len(targets)), 2), chosen.positives + chosen.negatives)
    # All that the host must know is read here, so that it need not wait while the heads run.
    assigned = [assign_levels(pooler, boxes) for pooler, _ in poolers]
    host_matched, *host_levels = torch.stack([matched, *assigned]).cpu().numpy()
    host_boxes = boxes[:num_pos].cpu()
    gt_boxes = gt.boxes[chosen.image[:num_pos], matched[:num_pos]]
    box_loss = box_regression_loss(heads.box_predictor, boxes[:num_pos], gt_boxes)
    host_masked = _rows_with_masks(targets, image[:num_pos], host_matched[:num_pos])
    masked = upload(host_masked, device)
    mask_image = image[host_masked]

    maps = _maps_to_pool(heads, images, levels)
    features = pool(*poolers[0], maps, boxes, image, host_levels[0])
    if len(poolers) > 1:
        mask_levels = host_levels[1][host_masked]
        mask_features = pool(*poolers[1], maps, boxes[masked], mask_image, mask_levels)
    del maps
    features = shared_transform(heads, features)
    scores, deltas = predict_boxes(heads, features)
    if len(poolers) == 1 and heads.mask_on:
        mask_features = features[masked]
    del features

    log_classes(chosen, scores, classes)
    weights = upload(_roi_weights(image, images), device, torch.float32)
    deltas = _select_class(deltas[:num_pos].unflatten(1, (-1, 4)), classes[:num_pos])
    labels = classes
    if heads.iou_scores:
        transform = heads.box_predictor.box2box_transform
        predicted = transform.apply_deltas(deltas.detach(), boxes[:num_pos])
        labels = _soft_targets(classes, iou(predicted, gt_boxes), heads.num_classes)
    losses = {
        "loss_cls": (F.cross_entropy(scores, labels, reduction="none") * weights).sum(),
        "loss_box_reg": (box_loss(deltas) * weights[:num_pos]).sum(),
    }
    for name in losses:
        losses[name] = losses[name] * heads.box_predictor.loss_weight.get(name, 1.0)
    if not heads.mask_on:
        return losses

    logits = _select_class(heads.mask_head.layers(mask_features), classes[masked])
    if not len(masked):
        return losses | {"loss_mask": logits.sum()}
    gt_masks = mask_targets(
        targets,
        mask_image,
        host_matched[host_masked],
        host_boxes[host_masked],
        logits.shape[-1],
        device,
    )
    log_masks(logits, gt_masks, heads.mask_head.vis_period)
    errors = F.binary_cross_entropy_with_logits(logits, gt_masks.float(), reduction="none")
    mask_weights = _roi_weights(mask_image, images) * heads.mask_head.loss_weight
    weights = upload(mask_weights, device, torch.float32)
    return losses | {"loss_mask": (errors.mean(dim=(1, 2)) * weights).sum()}


def _detect(
    heads: BatchedHeads, images: PaddedImages, levels: Features, proposals: list[Instances]
) -> list[Instances]:
    """Runs the box and mask heads, and returns each image's detections before postprocessing."""
    poolers = poolers_of(heads)
    maps = _maps_to_pool(heads, images, levels)

    def features(pooler: ROIPooler, names: list[str], box_lists: list[Boxes]) -> Tensor:
        boxes = Boxes.cat(box_lists).tensor
        image = np.repeat(np.arange(len(box_lists)), [len(own) for own in box_lists])
        level = assign_levels(pooler, boxes).cpu().numpy()
        return shared_transform(heads, pool(pooler, names, maps, boxes, image, level))

    logits, deltas = predict_boxes(
        heads, features(*poolers[0], [x.proposal_boxes for x in proposals])
    )
    instances, _ = heads.box_predictor.inference(
        (logits.to(stats_dtype(logits)), deltas), proposals
    )
    if not heads.mask_on:
        return instances
    return heads.mask_head(features(*poolers[-1], [x.pred_boxes for x in instances]), instances)


def _maps_to_pool(
    heads: ROIHeads, images: PaddedImages, levels: Features
) -> dict[str, tuple[Tensor, ...]]:
    names = {name for _, own in poolers_of(heads) for name in own}
    return {name: images.for_pooling(levels, name) for name in sorted(names)}


def poolers_of(heads: ROIHeads) -> list[tuple[ROIPooler, list[str]]]:
    """Returns the box head's pooler with its levels' names, and the mask head's if it has one."""
    if isinstance(heads, Res5ROIHeads):
        return [(heads.pooler, heads.in_features)]
    poolers = [(heads.box_pooler, heads.box_in_features)]
    if heads.mask_on:
        poolers.append((heads.mask_pooler, heads.mask_in_features))
    return poolers


def shared_transform(heads: ROIHeads, pooled: Tensor) -> Tensor:
    """Applies C4's res5 to features (R, C, size, size). Other heads share no layers."""
    if isinstance(heads, GNRes5ROIHeads):
        return heads.transform(pooled)
    if isinstance(heads, Res5ROIHeads):
        return heads.res5(pooled)
    return pooled


def predict_boxes(heads: ROIHeads, features: Tensor) -> tuple[Tensor, Tensor]:
    """From ``shared_transform``'s output to logits (R, classes + 1) and deltas (R, 4 * k)."""
    if isinstance(heads, Res5ROIHeads):
        return heads.box_predictor(features.mean(dim=[2, 3]))
    return heads.box_predictor(heads.box_head(features))


def _sample_rois(
    heads: ROIHeads, proposals: list[Instances], gt: GroundTruth, generators: Generators
) -> tuple[Sample, Tensor, Tensor, Tensor]:
    """The RoIs to train on, with their boxes (R, 4), classes (R,) and objects' indices (R,)."""
    candidates = [own.proposal_boxes.tensor for own in proposals]
    boxes = pad_sequence(candidates, batch_first=True)
    counts = np.array([own.shape[:1] for own in candidates])
    valid = upload(np.arange(boxes.shape[1]) < counts, boxes.device)
    if heads.proposal_append_gt:
        boxes = torch.cat([boxes, gt.boxes], dim=1)
        valid = torch.cat([valid, gt.valid], dim=1)
    matched, labels = match(heads.proposal_matcher, gt, boxes, valid)
    classes = torch.where(labels > 0, gt.classes.gather(1, matched), -1)
    # In an image without objects, every proposal is background.
    classes.masked_fill_(torch.where(gt.valid[:, :1], labels == 0, valid), heads.num_classes)
    negative = classes == heads.num_classes
    positive = (classes >= 0) & ~negative
    chosen = subsample(positive, negative, heads, generators)
    rows = (chosen.image, chosen.index)
    return chosen, boxes[rows], classes[rows], matched[rows]


def _soft_targets(classes: Tensor, overlaps: Tensor, background: int) -> Tensor:
    """Each positive's class gets its box's overlap, and the background gets the rest.

    Args:
        classes: (R,), the positives first.
        overlaps: (P,), one for each positive.
        background: Its index, which is the last.

    Returns:
        Probabilities of shape (R, background + 1).
    """
    shares = F.pad(overlaps, (0, len(classes) - len(overlaps)))[:, None]
    targets = F.pad(1 - shares, (background, 0))
    return targets.scatter_add_(1, classes[:, None], shares)


def _rows_with_masks(
    targets: list[Instances], image: np.ndarray, matched: np.ndarray
) -> np.ndarray:
    keep = np.ones(len(image), bool)
    for index, target in enumerate(targets):
        if target.has("gt_has_mask"):
            keep[image == index] = target.gt_has_mask.cpu().numpy()[matched[image == index]]
    return keep.nonzero()[0]


def _roi_weights(image: np.ndarray, images: PaddedImages) -> np.ndarray:
    """Each RoI's weight in a loss, given its image."""
    if images.per_image:
        return 1 / (np.bincount(image)[image] * len(images))
    return np.ones(len(image)) / len(image)


def _select_class(predictions: Tensor, classes: Tensor) -> Tensor:
    """Each row's prediction for its class, or the one that all classes share."""
    if predictions.shape[1] == 1:
        return predictions[:, 0]
    return predictions[torch.arange(len(classes), device=classes.device), classes]
