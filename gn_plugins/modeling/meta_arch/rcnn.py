"""Mask R-CNN in which an image's result does not depend on the other images of its batch."""

import math
from collections import defaultdict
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
from ..batched.feature_maps import Features, PaddedImages, Size
from ..batching import Batching, compiled_backbone, follows_extents, round_up
from .base import GNModel, Inputs, Losses, mean_losses

Seeds = list[int | None]


@META_ARCH_REGISTRY.register()
class GNGeneralizedRCNN(GNModel, GeneralizedRCNN):
    """A ``GeneralizedRCNN`` that keeps a batch's padding out of GN's statistics.

    It takes and returns what its base class does. A sample's "seed", if it has one, decides which
    anchors and RoIs it trains on. With ``ignore_padding``, the training loss is the mean of the
    losses that the images would have on their own.

    Args:
        batching: With ``MODEL.GN.BATCHING together``, the images run as one batch and GN is given
            each one's size. With ``apart``, only images that pad to the same size share a pass of
            the backbone.
    """

    @configurable
    def __init__(self, *, batching: Batching = Batching(), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.batching = batching
        if batching.fixed_sides and not self._follows_extents:
            raise InputError(
                "MODEL.GN.COMPILE needs one of our ResNet backbones with GN, LN or IN, and without "
                "deformable convs or trainable BN. Set it to False."
            )

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return super().from_config(cfg) | {"batching": Batching.from_config(cfg)}

    @property
    def is_together(self) -> bool:
        """Whether images of different sizes run as one batch on the model's device."""
        return self.batching.is_together(self.device)

    @property
    def takes_bf16(self) -> bool:
        """Whether all its heads are known to keep their boxes and scores in fp32 under autocast."""
        return type(self) is GNGeneralizedRCNN and self._heads_take_batches

    def forward(self, batched_inputs: Inputs) -> Losses | list:
        with self.memory_policy.recomputing():
            if not self.training:
                return self.inference(batched_inputs)
            self._require_settings_obeyed()
            if self.trains_alone:
                return self._per_image_losses(batched_inputs)
            if not self.is_together:
                return super().forward(batched_inputs)
            images, features = self._features(batched_inputs, per_image=False)
            return self._head_losses(batched_inputs, images, features, [None] * len(images))

    def inference(
        self,
        batched_inputs: Inputs,
        detected_instances: list[Instances] | None = None,
        do_postprocess: bool = True,
    ) -> list:
        """As in ``GeneralizedRCNN``, but each image gets the result that it has alone."""
        assert not self.training
        if detected_instances is None and self._uses_extents and self._heads_take_batches:
            images, features = self._features(batched_inputs)
            proposals, _ = self.proposal_generator(images, features, None)
            instances, _ = self.roi_heads(images, features, proposals, None)
            if do_postprocess:
                return self._postprocess(instances, batched_inputs, images.image_sizes)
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
        device = self.device
        uploaded = [{**x, "image": upload(x["image"], device)} for x in batched_inputs]
        images = super().preprocess_image(uploaded)
        return ImageList(self.memory_policy.arrange(images.tensor), images.image_sizes)

    @property
    def _uses_extents(self) -> bool:
        return self._follows_extents and self.is_together

    @property
    def _heads_take_batches(self) -> bool:
        heads = (self.proposal_generator, self.roi_heads)
        return all(getattr(head, "takes_batches", False) for head in heads)

    def _per_image_losses(self, inputs: Inputs) -> Losses:
        """The mean of the losses that the images have on their own."""
        seeds = _seeds_of(inputs)
        if self._uses_extents and self._heads_take_batches:
            return self._head_losses(inputs, *self._features(inputs), seeds)
        groups = [range(len(inputs))] if self._uses_extents else self._same_size_groups(inputs)
        losses = []
        for group in groups:
            images, features = self._features([inputs[index] for index in group])
            singles = zip(
                group, images.tensor, images.image_sizes, images.split(features), strict=True
            )
            for index, pixels, size, maps in singles:
                height, width = self._size_alone(size)
                single = PaddedImages(pixels[None, :, :height, :width], [size], per_image=True)
                losses.append(self._head_losses([inputs[index]], single, maps, [seeds[index]]))
        return mean_losses(losses)

    def _features(self, inputs: Inputs, per_image: bool = True) -> tuple[PaddedImages, Features]:
        """Runs the backbone once on all of ``inputs``. Without ``per_image``, padding counts."""
        plain = self.preprocess_image(inputs)
        pixels = plain.tensor
        images = PaddedImages(pixels, plain.image_sizes, per_image)
        height, width = pixels.shape[2:]
        extents = [(height, width)] * len(inputs)
        if per_image:
            extents = [self._size_alone(size) for size in images.image_sizes]
        size, is_fixed = self.batching.padded_size(pixels, self.training)
        if not self._uses_extents or (set(extents) == {size} and not is_fixed):
            return images, self.backbone(pixels)

        if size != (height, width):
            pixels = F.pad(pixels, (0, size[1] - width, 0, size[0] - height))
            pixels = self.memory_policy.arrange(pixels)
        for name, stride in self._strides.items():
            images.extents[name] = [
                (math.ceil(h / stride), math.ceil(w / stride)) for h, w in extents
            ]
        limits = upload(extents, pixels.device)
        if is_fixed:
            return images, compiled_backbone()(self.backbone, pixels, limits)
        return images, self.backbone(pixels, extents=limits)

    def _head_losses(
        self, inputs: Inputs, images: PaddedImages, features: Features, seeds: Seeds
    ) -> Losses:
        """Runs the RPN and the RoI heads once on all of ``inputs``."""
        device = self.device
        targets = [sample["instances"] for sample in inputs]
        if self._heads_take_batches:
            images.generators = [_generator(seed, device) for seed in seeds]
            return self._call_heads(inputs, images, features, targets)
        # Other heads are given either one image, or a batch without seeds.
        plain = ImageList(images.tensor, images.image_sizes)
        targets = [target.to(device) for target in targets]
        with seeded(seeds[0], device):
            return self._call_heads(inputs, plain, images.trimmed(features), targets)

    def _call_heads(
        self, inputs: Inputs, images: ImageList, features: Features, targets: list[Instances]
    ) -> Losses:
        if self.proposal_generator is None:
            proposals = [sample["proposals"].to(self.device) for sample in inputs]
            rpn_losses = {}
        else:
            proposals, rpn_losses = self.proposal_generator(images, features, targets)
        _, losses = self.roi_heads(images, features, proposals, targets)
        if self.vis_period > 0 and get_event_storage().iter % self.vis_period == 0:
            self.visualize_training(inputs, proposals)
        return losses | rpn_losses

    def _inspect_layers(self) -> None:
        super()._inspect_layers()
        self._follows_extents = follows_extents(self.backbone)
        self._strides = {name: shape.stride for name, shape in self.backbone.output_shape().items()}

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
