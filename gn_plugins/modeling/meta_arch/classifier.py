"""One classifier for images, clips and vectors."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, Backbone, build_backbone
from torch import Tensor, nn
from torch.nn import functional as F

from ...layers.dropout import seeded_dropout
from ...layers.init import initialize
from ...transfer import upload, upload_stack
from ..backbones.mlp import MLP
from ..builders import with_our_builders
from ..memory_policy import MemoryPolicy
from .base import adapt_to_config


def quadratic_cost(logits: Tensor, labels: Tensor) -> Tensor:
    """Half the squared distance from the softmax to the one-hot label, averaged over samples."""
    errors = logits.softmax(dim=1) - F.one_hot(labels, logits.shape[1])
    return errors.square().sum(dim=1).mean() / 2


LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "log": F.cross_entropy,
    "quadratic": quadratic_cost,
}


@META_ARCH_REGISTRY.register()
class Classifier(nn.Module):
    """A backbone, average pooling, dropout and one linear layer.

    Attributes:
        training_scores: Those of the latest training batch. They are not returned with the loss,
            since detectron2's trainers add up all that is.
    """

    pixel_mean: Tensor
    pixel_std: Tensor
    takes_bf16 = True

    @configurable
    def __init__(
        self,
        *,
        backbone: Backbone,
        num_classes: int,
        crop_size: int,
        pixel_mean: Sequence[float],
        pixel_std: Sequence[float],
        dropout: float = 0.0,
        init: str = "default",
        loss: str = "log",
        memory_policy: MemoryPolicy = MemoryPolicy(),
        adapt: Callable[[nn.Module], None] | None = None,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        if adapt:
            adapt(self)
        self.memory_policy = memory_policy.suited_to(backbone)
        self.feature, shape = list(backbone.output_shape().items())[-1]
        self.window = math.ceil(crop_size / shape.stride)
        self.dropout = dropout
        self.loss = LOSSES[loss]
        self.linear = nn.Linear(shape.channels, num_classes)
        nn.init.normal_(self.linear.weight, std=0.01)
        nn.init.zeros_(self.linear.bias)
        if init != "default":
            initialize(self, init)
        if isinstance(backbone, MLP):
            # A vector has no channels, so one mean and one std serve all of it.
            pixel_mean = pixel_mean[:1]
            pixel_std = pixel_std[:1]
        self.register_buffer("pixel_mean", torch.tensor(pixel_mean), persistent=False)
        self.register_buffer("pixel_std", torch.tensor(pixel_std), persistent=False)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return {
            "backbone": build_backbone(with_our_builders(cfg)),
            "adapt": partial(adapt_to_config, cfg=cfg),
            "num_classes": cfg.MODEL.CLASSIFIER.NUM_CLASSES,
            "dropout": cfg.MODEL.CLASSIFIER.DROPOUT,
            "init": cfg.MODEL.CLASSIFIER.INIT,
            "loss": cfg.MODEL.CLASSIFIER.LOSS,
            "memory_policy": MemoryPolicy.from_config(cfg),
            "crop_size": cfg.INPUT.CROP_SIZE,
            "pixel_mean": cfg.MODEL.PIXEL_MEAN,
            "pixel_std": cfg.MODEL.PIXEL_STD,
        }

    @property
    def device(self) -> torch.device:
        return self.pixel_mean.device

    def forward(self, batched_inputs: list[dict[str, Any]]) -> dict[str, Tensor] | Tensor:
        """Returns ``{"loss_cls": ...}`` in training, and otherwise probabilities (N, classes).

        Args:
            batched_inputs: One dict for each sample, all of one size. "image" is (3, H, W) or
                (3, T, H, W) in 0-255, or a vector for an MLP. Training also needs an int "label",
                and takes the dropout's "seed" if there is one.
        """
        x = self.normalize(
            upload_stack([sample["image"] for sample in batched_inputs], self.device)
        )
        if not self.training:
            return self.logits(x).float().softmax(dim=-1).mean(dim=1)
        seeds = None
        if "seed" in batched_inputs[0]:
            seeds = [sample["seed"] for sample in batched_inputs]
        features = self._features(x, seeds)
        if features.dim() > 2:
            features = features.flatten(2).mean(dim=2)
        if self.dropout:
            features = seeded_dropout(features, self.dropout, seeds)
        labels = upload([sample["label"] for sample in batched_inputs], self.device)
        logits = self.linear(features).float()
        self.training_scores = {"top1": 100 * (logits.argmax(dim=1) == labels).float().mean()}
        return {"loss_cls": self.loss(logits, labels)}

    def normalize(self, pixels: Tensor) -> Tensor:
        """Returns ``pixels`` (N, C, *) on the model's device, less the mean and over the std."""
        per_channel = (-1,) + (1,) * (pixels.dim() - 2)
        centred = pixels.to(self.device) - self.pixel_mean.view(per_channel)
        return centred / self.pixel_std.view(per_channel)

    def logits(self, x: Tensor) -> Tensor:
        """Returns logits (N, positions, classes) for normalized input (N, C, *).

        A pool of the training crop's size slides over larger input, which gives the positions.
        """
        features = self._features(x)
        if features.dim() == 2:
            return self.linear(features)[:, None]
        if features.dim() == 5:
            features = features.mean(dim=2)
        window = [min(self.window, side) for side in features.shape[2:]]
        return self.linear(F.avg_pool2d(features, window, stride=1).flatten(2).transpose(1, 2))

    def _features(self, x: Tensor, seeds: list[int] | None = None) -> Tensor:
        with self.memory_policy.recomputing():
            x = self.memory_policy.arrange(x)
            if self.training and getattr(self.backbone, "takes_seeds", False):
                return self.backbone(x, seeds)[self.feature]
            return self.backbone(x)[self.feature]
