"""detectron2's StandardROIHeads and Res5ROIHeads over a batch."""

from dataclasses import replace
from functools import cache

import numpy as np
import torch
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.roi_heads import Res5ROIHeads, ROIHeads
from detectron2.structures import Boxes, Instances
from torch import Tensor
from torch.nn import functional as F

from ...transfer import upload
from ..heads import GNRes5ROIHeads
from .feature_maps import FeatureMaps, assign_levels, pool
from .mask_targets import mask_targets
from .matching import Generators, GroundTruth, Sample, iou, match, subsample
from .rpn import Proposals, box_regression_loss
from .statistics import log_classes, log_masks

# How far a side may move, as a share of the box. Most such boxes are still positives.
_JITTER = 0.25


def roi_losses(
    heads: ROIHeads,
    maps: FeatureMaps,
    proposals: Proposals,
    gt: GroundTruth,
    generators: Generators,
    per_image: bool,
    iou_scores: bool = False,
) -> dict[str, Tensor]:
    """Samples RoIs, runs the box and mask heads on them, and returns their losses.

    Args:
        heads: RoI heads that ``has_known_heads`` accepts.
        maps: The backbone's output.
        proposals: The RPN's output.
        gt: The batch's objects.
        generators: Each image's source of random numbers.
        per_image: Whether a loss is the mean of each image's own, and not the mean over all RoIs.
        iou_scores: Whether a class's score learns the IoU of the predicted box, in place of 1.
    """
    chosen, boxes, classes, matched = _sample_rois(heads, proposals, gt, generators)
    device = boxes.device
    num_images = len(generators)
    num_pos = sum(chosen.positives)
    poolers = poolers_of(heads)
    image = np.repeat(np.tile(np.arange(num_images), 2), chosen.positives + chosen.negatives)
    # All that the host must know is read here, so that it need not wait while the heads run.
    levels = [assign_levels(pooler, boxes) for pooler, _ in poolers]
    host_matched, *host_levels = torch.stack([matched, *levels]).cpu().numpy()
    gt_boxes = gt.boxes[chosen.image[:num_pos], matched[:num_pos]]
    box_loss = box_regression_loss(heads.box_predictor, boxes[:num_pos], gt_boxes)
    host_masked = _rows_with_masks(gt.targets, image[:num_pos], host_matched[:num_pos])
    masked = upload(host_masked, device)
    mask_image = image[host_masked]

    level_maps = cache(maps.for_pooling)
    features = pool(*poolers[0], level_maps, boxes, image, host_levels[0])
    if len(poolers) > 1:
        mask_levels = host_levels[1][host_masked]
        mask_features = pool(*poolers[1], level_maps, boxes[masked], mask_image, mask_levels)
    del level_maps
    features = shared_transform(heads, features)
    scores, deltas = predict_boxes(heads, features)
    if len(poolers) == 1 and heads.mask_on:
        mask_features = features[masked]
    del features

    log_classes(chosen, scores, classes)
    weights = upload(_roi_weights(image, num_images, per_image), device, torch.float32)
    deltas = _select_class(deltas[:num_pos].unflatten(1, (-1, 4)), classes[:num_pos])
    targets = classes
    if iou_scores:
        transform = heads.box_predictor.box2box_transform
        predicted = transform.apply_deltas(deltas.detach(), boxes[:num_pos])
        targets = _soft_targets(classes, iou(predicted, gt_boxes), heads.num_classes)
    losses = {
        "loss_cls": (F.cross_entropy(scores, targets, reduction="none") * weights).sum(),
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
        gt.targets, mask_image, host_matched[host_masked], boxes[masked], logits.shape[-1]
    )
    log_masks(logits, gt_masks)
    errors = F.binary_cross_entropy_with_logits(logits, gt_masks.float(), reduction="none")
    mask_weights = _roi_weights(mask_image, num_images, per_image) * heads.mask_head.loss_weight
    weights = upload(mask_weights, device, torch.float32)
    return losses | {"loss_mask": (errors.mean(dim=(1, 2)) * weights).sum()}


def with_jittered_boxes(
    proposals: Proposals, gt: GroundTruth, generators: Generators, copies: int
) -> Proposals:
    """Adds ``copies`` of each true box with its sides moved at random.

    The box head then has boxes to refine from the first step on, and for objects that the RPN
    still misses.
    """
    jittered = gt.boxes.repeat_interleave(copies, dim=1)
    for padded, count, generator in zip(jittered, gt.counts, generators, strict=True):
        boxes = padded[: count * copies]
        sides = (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
        boxes += sides * torch.empty_like(boxes).uniform_(-_JITTER, _JITTER, generator=generator)
    return replace(
        proposals,
        boxes=torch.cat([proposals.boxes, jittered], dim=1),
        valid=torch.cat([proposals.valid, gt.valid.repeat_interleave(copies, dim=1)], dim=1),
    )


def detect(heads: ROIHeads, maps: FeatureMaps, proposals: Proposals) -> list[Instances]:
    """Runs the box and mask heads, and returns each image's detections before postprocessing."""
    counts = proposals.valid.sum(dim=1).tolist()
    instances = [
        Instances(size, proposal_boxes=Boxes(boxes[:count]))
        for size, boxes, count in zip(maps.images.image_sizes, proposals.boxes, counts, strict=True)
    ]
    poolers = poolers_of(heads)
    level_maps = cache(maps.for_pooling)

    def features(pooler: ROIPooler, names: list[str], box_lists: list[Boxes]) -> Tensor:
        boxes = Boxes.cat(box_lists).tensor
        image = np.repeat(np.arange(len(box_lists)), [len(own) for own in box_lists])
        levels = assign_levels(pooler, boxes).cpu().numpy()
        return shared_transform(heads, pool(pooler, names, level_maps, boxes, image, levels))

    predictions = predict_boxes(heads, features(*poolers[0], [x.proposal_boxes for x in instances]))
    instances, _ = heads.box_predictor.inference(predictions, instances)
    if not heads.mask_on:
        return instances
    return heads.mask_head(features(*poolers[-1], [x.pred_boxes for x in instances]), instances)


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
    heads: ROIHeads, proposals: Proposals, gt: GroundTruth, generators: Generators
) -> tuple[Sample, Tensor, Tensor, Tensor]:
    """The RoIs to train on, with their boxes (R, 4), classes (R,) and objects' indices (R,)."""
    boxes = proposals.boxes
    valid = proposals.valid
    if heads.proposal_append_gt:
        boxes = torch.cat([boxes, gt.boxes], dim=1)
        valid = torch.cat([valid, gt.valid], dim=1)
    matched, labels = match(heads.proposal_matcher, gt, boxes, valid)
    classes = torch.where(labels > 0, gt.classes.gather(1, matched), -1)
    # In an image without objects, every proposal is background.
    classes.masked_fill_(torch.where(gt.valid[:, :1], labels == 0, valid), heads.num_classes)
    negative = classes == heads.num_classes
    positive = (classes >= 0) & ~negative
    chosen = subsample(
        positive, negative, heads.batch_size_per_image, heads.positive_fraction, generators
    )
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


def _roi_weights(image: np.ndarray, num_images: int, per_image: bool) -> np.ndarray:
    """Each RoI's weight in a loss, given its image."""
    if per_image:
        return 1 / (np.bincount(image)[image] * num_images)
    return np.ones(len(image)) / len(image)


def _select_class(predictions: Tensor, classes: Tensor) -> Tensor:
    """Each row's prediction for its class, or the one that all classes share."""
    if predictions.shape[1] == 1:
        return predictions[:, 0]
    return predictions[torch.arange(len(classes), device=classes.device), classes]
