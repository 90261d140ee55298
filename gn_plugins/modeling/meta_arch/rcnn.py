"""Mask R-CNN in which an image's result does not depend on the other images of its batch."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, GeneralizedRCNN
from detectron2.structures import ImageList, Instances
from detectron2.utils.events import get_event_storage
from torch.nn import functional as F

from ...errors import InputError
from ...seeding import seeded
from ...transfer import upload
from ..batched.feature_maps import FeatureMaps, Size
from ..batched.matching import GroundTruth
from ..batched.roi_heads import detect, roi_losses, with_jittered_boxes
from ..batched.rpn import AnchorPredictions
from ..batching import Batching, compiled_backbone, follows_extents, has_known_heads, round_up
from ..heads import pool_in_full_precision, skip_unmasked_objects
from ..memory_policy import MemoryPolicy
from ..norm_settings import check_norm_settings
from ..norms import has_batch_statistics
from .each_alone import Inputs, Losses, mean_losses

Seeds = list[int | None]


@dataclass(frozen=True)
class Route:
    """How one batch goes through the model."""

    # Each image gets the result that it has alone. Otherwise the padding counts, as in detectron2.
    per_image: bool
    # The backbone takes images of different sizes in one pass.
    together: bool
    # The ``batched`` package runs the heads, in place of their own ``forward``.
    batched_heads: bool


@META_ARCH_REGISTRY.register()
class GNGeneralizedRCNN(GeneralizedRCNN):
    """A ``GeneralizedRCNN`` that keeps a batch's padding out of GN's statistics.

    It takes and returns what its base class does. A sample's "seed", if it has one, decides which
    anchors and RoIs it trains on.

    Args:
        ignore_padding: Whether the training loss is the mean of the losses that the images would
            have on their own.
        memory_policy: What the backward pass recomputes, and the layout of the maps.
        batching: With ``MODEL.GN.BATCHING together``, the images run as one batch and GN is given
            each one's size. With ``apart``, only images that pad to the same size share a pass of
            the backbone.
        jittered_boxes: How many randomly moved copies of each true box join the proposals.
        iou_scores: Whether scores learn the IoU of their boxes. Both options apply only on the
            route with batched heads.
    """

    @configurable
    def __init__(
        self,
        *,
        ignore_padding: bool = True,
        memory_policy: MemoryPolicy = MemoryPolicy(),
        batching: Batching = Batching(),
        jittered_boxes: int = 0,
        iou_scores: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.ignore_padding = ignore_padding
        self.batching = batching
        self.jittered_boxes = jittered_boxes
        self.iou_scores = iou_scores
        self.memory_policy = memory_policy.suited_to(self)
        pool_in_full_precision(self)
        skip_unmasked_objects(self)
        self._inspect_layers()
        if batching.fixed_sides and not self._follows_extents:
            raise InputError(
                "MODEL.GN.COMPILE needs one of our ResNet backbones with GN, LN or IN, and without "
                "deformable convs or trainable BN. Set it to False."
            )

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        check_norm_settings(cfg)
        return super().from_config(cfg) | {
            "ignore_padding": cfg.MODEL.GN.IGNORE_PADDING,
            "memory_policy": MemoryPolicy.from_config(cfg),
            "batching": Batching.from_config(cfg),
            "jittered_boxes": cfg.MODEL.ROI_HEADS.JITTERED_BOXES,
            "iou_scores": cfg.MODEL.ROI_HEADS.IOU_SCORES,
        }

    def train(self, mode: bool = True) -> "GNGeneralizedRCNN":
        # Layers may have been swapped since, and looking is too slow for every step.
        self._inspect_layers()
        return super().train(mode)

    @property
    def is_together(self) -> bool:
        """Whether images of different sizes run as one batch on the model's device."""
        return self.batching.is_together(self.device)

    def _choose_route(self) -> Route:
        # Trainable BN needs the whole batch for its statistics.
        per_image = not self.training or (self.ignore_padding and not self._has_batch_statistics)
        return Route(
            per_image=per_image,
            # Only a backbone that takes extents can keep the padding out of an image's result.
            together=self.is_together and (self._follows_extents or not per_image),
            batched_heads=not self._visualizes_this_step() and has_known_heads(self),
        )

    def forward(self, batched_inputs: Inputs) -> Losses | list:
        with self.memory_policy.recomputing():
            if not self.training:
                return self.inference(batched_inputs)
            route = self._choose_route()
            if route.per_image:
                return self._per_image_losses(batched_inputs, route)
            if not route.together:
                return super().forward(batched_inputs)
            maps = self._feature_maps(batched_inputs, route)
            return self._head_losses(batched_inputs, maps, [None] * len(batched_inputs), route)

    def inference(
        self,
        batched_inputs: Inputs,
        detected_instances: list[Instances] | None = None,
        do_postprocess: bool = True,
    ) -> list:
        """As in ``GeneralizedRCNN``, but each image gets the result that it has alone."""
        assert not self.training
        route = self._choose_route()
        if detected_instances is None and route.together and route.batched_heads:
            maps = self._feature_maps(batched_inputs, route)
            proposals = AnchorPredictions(self.proposal_generator, maps).proposals()
            instances = detect(self.roi_heads, maps, proposals)
            if do_postprocess:
                return self._postprocess(instances, batched_inputs, maps.images.image_sizes)
            return instances

        results: dict[int, object] = {}
        for group in self._same_size_groups(batched_inputs):
            inputs = [batched_inputs[index] for index in group]
            given = detected_instances and [detected_instances[index] for index in group]
            outputs = super().inference(inputs, given, do_postprocess)
            results.update(zip(group, outputs, strict=True))
        return [results[index] for index in sorted(results)]

    def preprocess_image(self, batched_inputs: Inputs) -> ImageList:
        """As in ``GeneralizedRCNN``, without waiting for the device and in the faster layout."""
        uploaded = [{**x, "image": upload(x["image"], self.device)} for x in batched_inputs]
        images = super().preprocess_image(uploaded)
        return ImageList(self.memory_policy.arrange(images.tensor), images.image_sizes)

    def _per_image_losses(self, inputs: Inputs, route: Route) -> Losses:
        """The mean of the losses that the images have on their own."""
        seeds = _seeds_of(inputs)
        if route.together and route.batched_heads:
            return self._head_losses(inputs, self._feature_maps(inputs, route), seeds, route)
        groups = [range(len(inputs))] if route.together else self._same_size_groups(inputs)
        losses = []
        for group in groups:
            shared = self._feature_maps([inputs[index] for index in group], route)
            for index, maps in zip(group, shared.split(), strict=True):
                losses.append(self._head_losses([inputs[index]], maps, [seeds[index]], route))
        return mean_losses(losses)

    def _feature_maps(self, inputs: Inputs, route: Route) -> FeatureMaps:
        """Runs the backbone once on all of ``inputs``."""
        images = self.preprocess_image(inputs)
        pixels = images.tensor
        if route.together and self._follows_extents:
            height, width = pixels.shape[2:]
            if route.per_image:
                extents = [self._size_alone(size) for size in images.image_sizes]
            else:
                extents = [(height, width)] * len(inputs)
            size, is_fixed = self.batching.padded_size(pixels, self.training)
            if is_fixed or set(extents) != {size}:
                if size != (height, width):
                    pixels = F.pad(pixels, (0, size[1] - width, 0, size[0] - height))
                    pixels = self.memory_policy.arrange(pixels)
                limits = upload(extents, pixels.device)
                if is_fixed:
                    levels = compiled_backbone()(self.backbone, pixels, limits)
                else:
                    levels = self.backbone(pixels, extents=limits)
                return FeatureMaps(images, levels, self._strides, extents)
        return FeatureMaps(images, self.backbone(pixels), self._strides)

    def _head_losses(self, inputs: Inputs, maps: FeatureMaps, seeds: Seeds, route: Route) -> Losses:
        """Runs the RPN and the RoI heads once on all of ``inputs``."""
        targets = [sample["instances"] for sample in inputs]
        if route.batched_heads:
            anchors = AnchorPredictions(self.proposal_generator, maps)
            gt = GroundTruth(targets, self.device)
            generators = [_generator(seed, self.device) for seed in seeds]
            rpn_losses, proposals = anchors.losses_and_proposals(gt, generators)
            del anchors
            if self.jittered_boxes:
                proposals = with_jittered_boxes(proposals, gt, generators, self.jittered_boxes)
            losses = roi_losses(
                self.roi_heads, maps, proposals, gt, generators, route.per_image, self.iou_scores
            )
            return losses | rpn_losses

        # The heads' own forward is given either one image, or a batch without seeds.
        with seeded(seeds[0], self.device):
            maps = maps.trimmed()
            targets = [target.to(self.device) for target in targets]
            if self.proposal_generator is None:
                boxes = [sample["proposals"].to(self.device) for sample in inputs]
                rpn_losses = {}
            else:
                boxes, rpn_losses = self.proposal_generator(maps.images, maps.levels, targets)
            _, losses = self.roi_heads(maps.images, maps.levels, boxes, targets)
            if self._visualizes_this_step():
                self.visualize_training(inputs, boxes)
        return losses | rpn_losses

    def _inspect_layers(self) -> None:
        self._has_batch_statistics = has_batch_statistics(self)
        self._follows_extents = follows_extents(self.backbone)
        self._strides = {name: shape.stride for name, shape in self.backbone.output_shape().items()}

    def _visualizes_this_step(self) -> bool:
        period = self.vis_period
        return self.training and period > 0 and get_event_storage().iter % period == 0

    def _size_alone(self, size: Size) -> Size:
        """The size that an image is padded to in a batch of one."""
        multiple = max(self.backbone.size_divisibility, 1)
        return round_up(size[0], multiple), round_up(size[1], multiple)

    def _same_size_groups(self, inputs: Inputs) -> list[list[int]]:
        groups = defaultdict(list)
        for index, sample in enumerate(inputs):
            groups[self._size_alone(sample["image"].shape[-2:])].append(index)
        return list(groups.values())


def _seeds_of(inputs: Inputs) -> Seeds:
    """Unseeded images get seeds from torch's generator. A single one draws from it directly."""
    if len(inputs) == 1 or all("seed" in sample for sample in inputs):
        return [sample.get("seed") for sample in inputs]
    return torch.randint(2**62, (len(inputs),)).tolist()


def _generator(seed: int | None, device: torch.device) -> torch.Generator | None:
    if seed is None:
        return None
    return torch.Generator(device).manual_seed(seed)
