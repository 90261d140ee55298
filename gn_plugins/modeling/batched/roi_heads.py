"""detectron2's StandardROIHeads and Res5ROIHeads over a batch."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.roi_heads import Res5ROIHeads
from detectron2.structures import Instances
from torch import Tensor
from torch.nn import functional as F

from ...transfer import upload
from ..heads.roi_heads import GNRes5ROIHeads
from .box_loss import box_loss_of
from .feature_maps import FeatureMaps
from .mask_targets import mask_targets
from .matching import Objects, match
from .pooling import Pyramid, levels_of, pool
from .rpn import Proposals
from .sampling import Generators, Sample, sample
from .statistics import log_classes, log_masks


@dataclass
class Regions:
    """The RoIs that a step trains on, in their Sample's order."""

    chosen: Sample
    boxes: Tensor
    classes: Tensor
    owners: Tensor  # Each one's best object within its image.


def sample_regions(
    heads: Any, proposals: Proposals, objects: Objects, generators: Generators
) -> Regions:
    boxes, valid = proposals.boxes, proposals.valid
    if heads.proposal_append_gt:
        boxes, valid = (
            torch.cat([boxes, objects.boxes], dim=1),
            torch.cat([valid, objects.real], dim=1),
        )
    owners, labels = match(heads.proposal_matcher, objects, boxes, valid)
    classes = torch.where(labels > 0, objects.classes.gather(1, owners), -1)
    classes.masked_fill_(torch.where(objects.real[:, :1], labels == 0, valid), heads.num_classes)
    negative = classes == heads.num_classes
    positive = (classes >= 0) & ~negative
    chosen = sample(
        positive, negative, heads.batch_size_per_image, heads.positive_fraction, generators
    )
    rows = (chosen.image, chosen.index)
    return Regions(chosen, boxes[rows], classes[rows], owners[rows])


def region_losses(
    heads: Any,
    maps: FeatureMaps,
    regions: Regions,
    objects: Objects,
    targets: list[Instances],
    each_alone: bool,
) -> dict[str, Tensor]:
    """With ``each_alone`` a loss is the mean of each image's own. Otherwise it is the mean over all RoIs."""
    chosen, boxes, classes, predictor = (
        regions.chosen,
        regions.boxes,
        regions.classes,
        heads.box_predictor,
    )
    count, poolers = sum(chosen.positives), _poolers(heads)
    image = np.repeat(np.tile(np.arange(len(targets)), 2), chosen.positives + chosen.negatives)
    # All that the host must know is read here, so that it need not wait while the heads run.
    owner, *levels = (
        torch.stack([regions.owners, *(levels_of(p, boxes) for p, _ in poolers)]).cpu().numpy()
    )
    box_loss = box_loss_of(
        predictor, boxes[:count], objects.boxes[chosen.image[:count], regions.owners[:count]]
    )
    masked = _with_masks(targets, image[:count], owner[:count])
    on_device = upload(masked, boxes.device)

    pyramids = _pyramids(maps, poolers)
    features = pool(poolers[0][0], pyramids[0], boxes, image, levels[0])
    if len(poolers) > 1:
        mask_features = pool(
            poolers[1][0], pyramids[1], boxes[on_device], image[masked], levels[1][masked]
        )
    del pyramids
    features, (scores, deltas) = _predict_boxes(heads, features)
    if len(poolers) == 1 and heads.mask_on:
        mask_features = features[on_device]
    del features

    log_classes(chosen, scores, classes)
    shares = upload(_shares(image, len(targets), each_alone), boxes.device, torch.float32)
    deltas = _of_class(deltas[:count].unflatten(1, (-1, 4)), classes[:count])
    losses = {
        "loss_cls": (F.cross_entropy(scores, classes, reduction="none") * shares).sum(),
        "loss_box_reg": (box_loss(deltas) * shares[:count]).sum(),
    }
    losses = {name: loss * predictor.loss_weight.get(name, 1.0) for name, loss in losses.items()}
    if not heads.mask_on:
        return losses
    logits = _of_class(heads.mask_head.layers(mask_features), classes[on_device])
    if not len(masked):
        return losses | {"loss_mask": logits.sum()}
    wanted = mask_targets(targets, image[masked], owner[masked], boxes[on_device], logits.shape[-1])
    log_masks(logits, wanted)
    errors = F.binary_cross_entropy_with_logits(logits, wanted.float(), reduction="none").mean(
        dim=(1, 2)
    )
    shares = _shares(image[masked], len(targets), each_alone) * heads.mask_head.loss_weight
    return losses | {"loss_mask": (errors * upload(shares, boxes.device, torch.float32)).sum()}


def detect(heads: Any, maps: FeatureMaps, proposals: list[Instances]) -> list[Instances]:
    poolers = _poolers(heads)
    pyramids = _pyramids(maps, poolers)

    def pooled(which: int, boxes: list[Tensor]) -> Tensor:
        pooler, joined = poolers[which][0], torch.cat(boxes)
        image = np.repeat(np.arange(len(boxes)), [len(own) for own in boxes])
        return pool(pooler, pyramids[which], joined, image, levels_of(pooler, joined).cpu().numpy())

    predictions = _predict_boxes(
        heads, pooled(0, [own.proposal_boxes.tensor for own in proposals])
    )[1]
    found, _ = heads.box_predictor.inference(predictions, proposals)
    if not heads.mask_on:
        return found
    features = pooled(-1, [own.pred_boxes.tensor for own in found])
    return heads.mask_head(
        _res5(heads, features) if isinstance(heads, Res5ROIHeads) else features, found
    )


def _poolers(heads: Any) -> list[tuple[ROIPooler, list[str]]]:
    """The box head's pooler with its levels' names, and the mask head's if it has its own."""
    if isinstance(heads, Res5ROIHeads):
        return [(heads.pooler, heads.in_features)]
    masks = [(heads.mask_pooler, heads.mask_in_features)] if heads.mask_on else []
    return [(heads.box_pooler, heads.box_in_features), *masks]


def _pyramids(maps: FeatureMaps, poolers: list[tuple[ROIPooler, list[str]]]) -> list[Pyramid]:
    needed = {
        name: maps.for_pooling(name) for name in dict.fromkeys(n for _, own in poolers for n in own)
    }
    return [[needed[name] for name in names] for _, names in poolers]


def _res5(heads: Res5ROIHeads, pooled: Tensor) -> Tensor:
    return heads.transform(pooled) if isinstance(heads, GNRes5ROIHeads) else heads.res5(pooled)


def _predict_boxes(heads: Any, pooled: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """The box head's features, and the class scores and deltas."""
    if isinstance(heads, Res5ROIHeads):
        features = _res5(heads, pooled)
        return features, heads.box_predictor(features.mean(dim=[2, 3]))
    features = heads.box_head(pooled)
    return features, heads.box_predictor(features)


def _with_masks(targets: list[Instances], image: np.ndarray, owner: np.ndarray) -> np.ndarray:
    """The rows whose objects have a mask."""
    keep = np.ones(len(image), bool)
    for index, target in enumerate(targets):
        if target.has("gt_has_mask"):
            keep[image == index] = target.gt_has_mask.cpu().numpy()[owner[image == index]]
    return keep.nonzero()[0]


def _shares(image: np.ndarray, images: int, each_alone: bool) -> np.ndarray:
    """Each RoI's weight in a loss."""
    return 1 / (
        np.bincount(image)[image] * images if each_alone else np.full(len(image), len(image))
    )


def _of_class(predictions: Tensor, classes: Tensor) -> Tensor:
    """Each row's prediction for its class, or the one that all classes share."""
    if predictions.shape[1] == 1:
        return predictions[:, 0]
    return predictions[torch.arange(len(classes), device=classes.device), classes]
