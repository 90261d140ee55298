"""Mask R-CNN in which an image's result does not depend on its batch-mates."""

from collections import defaultdict
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, GeneralizedRCNN
from detectron2.structures import ImageList, Instances
from detectron2.utils.events import get_event_storage
from torch import Tensor
from torch.nn import functional as F

from ...errors import InputError
from ...seeding import seeded
from ...transfer import upload
from .. import batched
from ..batched import FeatureMaps
from ..batching import Batching, compiled_backbone, follows_extents, round_up
from ..heads.roi_hooks import pool_in_full_precision, skip_unmasked_objects
from ..memory_policy import MemoryPolicy
from ..norm_settings import check_norm_settings
from ..norms import has_batch_statistics

Inputs = list[dict[str, Any]]
Losses = dict[str, Tensor]


@META_ARCH_REGISTRY.register()
class GNGeneralizedRCNN(GeneralizedRCNN):
    """A ``GeneralizedRCNN`` that keeps a batch's padding out of GN's statistics.

    With ``MODEL.GN.BATCHING together``, the images run as one batch and GN is given each one's size. With
    ``apart``, only images that pad to the same size share a pass of the backbone. With ``ignore_padding``,
    the training loss is the mean of the losses that the images would have on their own.
    """

    @configurable
    def __init__(
        self,
        *,
        ignore_padding: bool = True,
        memory_policy: MemoryPolicy = MemoryPolicy(),
        batching: Batching = Batching(),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.ignore_padding, self.batching = ignore_padding, batching
        self.memory_policy = memory_policy.suited_to(self)
        pool_in_full_precision(self)
        skip_unmasked_objects(self)
        self._survey_parts()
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
        }

    def train(self, mode: bool = True) -> "GNGeneralizedRCNN":
        self._survey_parts()  # Layers may have been swapped since, and this is too slow for every step.
        return super().train(mode)

    @property
    def is_together(self) -> bool:
        return self.batching.is_together(self.device)

    def forward(self, batched_inputs: Inputs) -> Any:
        with self.memory_policy.recomputing():
            if not self.training:
                return self.inference(batched_inputs)
            # Trainable BN needs the batch-mates for its statistics.
            if self.ignore_padding and not self._has_batch_statistics:
                return self._losses_of_each_alone(batched_inputs)
            if not self.is_together:
                return super().forward(batched_inputs)
            maps = self._feature_maps(batched_inputs, each_alone=False)
            if self._batches_heads():
                targets = [sample["instances"] for sample in batched_inputs]
                return batched.losses(self, maps, targets, [None] * len(targets), each_alone=False)
            return self._stock_losses(batched_inputs, maps.trimmed())

    def preprocess_image(self, batched_inputs: Inputs) -> ImageList:
        device = self.device
        images = super().preprocess_image(
            [{**s, "image": upload(s["image"], device)} for s in batched_inputs]
        )
        return ImageList(self.memory_policy.arrange(images.tensor), images.image_sizes)

    def inference(
        self,
        batched_inputs: Inputs,
        detected_instances: list[Instances] | None = None,
        do_postprocess: bool = True,
    ) -> list[Any]:
        assert not self.training
        if (
            detected_instances is None
            and self.is_together
            and self._follows_extents
            and self._batches_heads()
        ):
            maps = self._feature_maps(batched_inputs, each_alone=True)
            found = batched.detections(self, maps)
            return (
                self._postprocess(found, batched_inputs, maps.images.image_sizes)
                if do_postprocess
                else found
            )
        results: dict[int, Any] = {}
        for group in self._same_size_groups(batched_inputs):
            given = (
                None
                if detected_instances is None
                else [detected_instances[index] for index in group]
            )
            outputs = super().inference(
                [batched_inputs[index] for index in group], given, do_postprocess
            )
            results.update(zip(group, outputs, strict=True))
        return [results[index] for index in range(len(batched_inputs))]

    def _survey_parts(self) -> None:
        self._has_batch_statistics = has_batch_statistics(self)
        self._follows_extents = follows_extents(self.backbone)
        self._strides = {name: shape.stride for name, shape in self.backbone.output_shape().items()}

    def _batches_heads(self) -> bool:
        return not self._draws_this_step() and batched.has_known_heads(self)

    def _draws_this_step(self) -> bool:
        return (
            self.training
            and self.vis_period > 0
            and get_event_storage().iter % self.vis_period == 0
        )

    def _size_alone(self, size: tuple[int, int]) -> tuple[int, int]:
        multiple = max(self.backbone.size_divisibility, 1)
        return round_up(size[0], multiple), round_up(size[1], multiple)

    def _same_size_groups(self, batched_inputs: Inputs) -> list[list[int]]:
        groups = defaultdict(list)
        for index, sample in enumerate(batched_inputs):
            groups[self._size_alone(sample["image"].shape[-2:])].append(index)
        return list(groups.values())

    def _feature_maps(self, inputs: Inputs, each_alone: bool) -> FeatureMaps:
        """Without ``each_alone``, the padding up to the largest image counts, as in detectron2."""
        images = self.preprocess_image(inputs)
        pixels, (height, width) = images.tensor, images.tensor.shape[2:]
        if self.is_together and self._follows_extents:
            extents = [
                self._size_alone(own) if each_alone else (height, width)
                for own in images.image_sizes
            ]
            size, fixed = self.batching.padded_size(pixels, self.training)
            if fixed or set(extents) != {size}:
                if size != (height, width):
                    pixels = self.memory_policy.arrange(
                        F.pad(pixels, (0, size[1] - width, 0, size[0] - height))
                    )
                limits = upload(extents, pixels.device)
                if fixed:
                    levels = compiled_backbone()(self.backbone, pixels, limits)
                else:
                    levels = self.backbone(pixels, extents=limits)
                return FeatureMaps(images, levels, self._strides, extents)
        return FeatureMaps(images, self.backbone(pixels), self._strides)

    def _losses_of_each_alone(self, inputs: Inputs) -> Losses:
        seeds, batches_heads = _seeds_of(inputs), self._batches_heads()

        def batched_losses(maps: FeatureMaps, members: list[int]) -> Losses:
            generators = [_generator(seeds[index], maps.images.device) for index in members]
            targets = [inputs[index]["instances"] for index in members]
            return batched.losses(self, maps, targets, generators, each_alone=True)

        everyone = list(range(len(inputs)))
        together = self.is_together and self._follows_extents
        if together and batches_heads:
            return batched_losses(self._feature_maps(inputs, each_alone=True), everyone)
        losses = []
        for group in [everyone] if together else self._same_size_groups(inputs):
            shared = self._feature_maps([inputs[index] for index in group], each_alone=True)
            for index, maps in zip(group, shared.each_alone(), strict=True):
                if batches_heads:
                    losses.append(batched_losses(maps, [index]))
                else:
                    with seeded(seeds[index], self.device):
                        losses.append(self._stock_losses([inputs[index]], maps))
        return {name: torch.stack([alone[name] for alone in losses]).mean() for name in losses[0]}

    def _stock_losses(self, inputs: Inputs, maps: FeatureMaps) -> Losses:
        """By the heads' own forward passes, whatever they are."""
        targets = [sample["instances"].to(self.device) for sample in inputs]
        if self.proposal_generator is None:
            proposals, proposal_losses = (
                [sample["proposals"].to(self.device) for sample in inputs],
                {},
            )
        else:
            proposals, proposal_losses = self.proposal_generator(maps.images, maps.levels, targets)
        _, detector_losses = self.roi_heads(maps.images, maps.levels, proposals, targets)
        if self._draws_this_step():
            self.visualize_training(inputs, proposals)
        return detector_losses | proposal_losses


def _seeds_of(inputs: Inputs) -> list[int | None]:
    """Images that bring no seed get one from torch's generator. One alone draws from that directly."""
    if len(inputs) == 1 or all("seed" in sample for sample in inputs):
        return [sample.get("seed") for sample in inputs]
    return torch.randint(2**62, (len(inputs),)).tolist()


def _generator(seed: int | None, device: torch.device) -> torch.Generator | None:
    return None if seed is None else torch.Generator(device).manual_seed(seed)
