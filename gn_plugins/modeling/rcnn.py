"""Mask R-CNN in which an image's result does not depend on its batch-mates."""

import math
from collections import defaultdict
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, GeneralizedRCNN
from detectron2.structures import ImageList, Instances
from detectron2.utils.events import get_event_storage
from torch import Tensor, nn

from .economy import Economy
from .norm_settings import check_norm_settings
from .norms import has_batch_statistics

Inputs = list[dict[str, Any]]


@META_ARCH_REGISTRY.register()
class GNGeneralizedRCNN(GeneralizedRCNN):
    """Batches only the images that pad to the same size.

    Padding up to a larger batch-mate would enter GN's statistics and change every feature. With
    ``ignore_padding`` the training loss, too, is the mean of each image's loss alone.
    """

    @configurable
    def __init__(self, *, ignore_padding: bool = True, economy: Economy = Economy(), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.ignore_padding = ignore_padding
        self.economy = economy.suited_to(self)
        pool_in_full_precision(self)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        check_norm_settings(cfg)
        ours = {"ignore_padding": cfg.MODEL.GN.IGNORE_PADDING, "economy": Economy.from_config(cfg)}
        return super().from_config(cfg) | ours

    def forward(self, batched_inputs: Inputs) -> Any:
        with self.economy.recomputing():
            return self._forward(batched_inputs)

    def preprocess_image(self, batched_inputs: Inputs) -> ImageList:
        images = super().preprocess_image(batched_inputs)
        return ImageList(self.economy.arrange(images.tensor), images.image_sizes)

    def _forward(self, batched_inputs: Inputs) -> Any:
        # Trainable BN needs the batch-mates for its statistics.
        if not (self.training and self.ignore_padding) or has_batch_statistics(self):
            return super().forward(batched_inputs)
        losses = []
        for group in self._same_size_groups(batched_inputs):
            inputs = [batched_inputs[index] for index in group]
            images = self.preprocess_image(inputs)
            levels = {name: level.split(1) for name, level in self.backbone(images.tensor).items()}
            for index, sample in enumerate(inputs):
                image = ImageList(images.tensor[index : index + 1], [images.image_sizes[index]])
                features = {name: level[index] for name, level in levels.items()}
                losses.append(self._losses_alone(sample, image, features))
        return {name: torch.stack([alone[name] for alone in losses]).mean() for name in losses[0]}

    def inference(
        self,
        batched_inputs: Inputs,
        detected_instances: list[Instances] | None = None,
        do_postprocess: bool = True,
    ) -> list[Any]:
        results: dict[int, Any] = {}
        for group in self._same_size_groups(batched_inputs):
            given = None if detected_instances is None else [detected_instances[index] for index in group]
            outputs = super().inference([batched_inputs[index] for index in group], given, do_postprocess)
            results.update(zip(group, outputs, strict=True))
        return [results[index] for index in range(len(batched_inputs))]

    def _same_size_groups(self, batched_inputs: Inputs) -> list[list[int]]:
        multiple = max(self.backbone.size_divisibility, 1)
        groups = defaultdict(list)
        for index, sample in enumerate(batched_inputs):
            groups[tuple(math.ceil(side / multiple) for side in sample["image"].shape[-2:])].append(index)
        return list(groups.values())

    def _losses_alone(
        self, sample: dict[str, Any], image: ImageList, features: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        if "seed" in sample:
            torch.manual_seed(sample["seed"])  # Anchor and RoI sampling draw from the global generator.
        targets = [sample["instances"].to(self.device)]
        if self.proposal_generator is None:
            proposals, proposal_losses = [sample["proposals"].to(self.device)], {}
        else:
            proposals, proposal_losses = self.proposal_generator(image, features, targets)
        _, detector_losses = self.roi_heads(image, features, proposals, targets)
        if self.vis_period > 0 and get_event_storage().iter % self.vis_period == 0:
            self.visualize_training([sample], proposals)
        return detector_losses | proposal_losses


def pool_in_full_precision(model: GeneralizedRCNN) -> None:
    """RoIAlign casts box coordinates to the features' dtype, and bf16 would move them by up to 4 pixels."""
    model.roi_heads.register_forward_pre_hook(_features_for_pooling)


def _features_for_pooling(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    if len(args) < 2:
        return args
    # Contiguous here, or each pooler would make its own copy.
    features = {
        name: level.to(torch.promote_types(level.dtype, torch.float32), memory_format=torch.contiguous_format)
        for name, level in args[1].items()
    }
    return args[0], features, *args[2:]


def skip_unmasked_objects(model: GeneralizedRCNN) -> None:
    """Keep objects whose ``gt_has_mask`` is false out of the mask loss of any R-CNN, ours or stock."""
    if model.roi_heads.mask_on:
        model.roi_heads.mask_head.register_forward_pre_hook(_drop_unmasked)


def _drop_unmasked(_: nn.Module, args: tuple[Tensor, list[Instances]]) -> tuple[Tensor, list[Instances]]:
    features, images = args
    if not any(rois.has("gt_has_mask") for rois in images):
        return args
    keep = [
        rois.gt_has_mask if rois.has("gt_has_mask") else features.new_ones(len(rois), dtype=torch.bool)
        for rois in images
    ]
    return features[torch.cat(keep)], [rois[kept] for rois, kept in zip(images, keep, strict=True)]
