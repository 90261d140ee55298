"""Gives any of detectron2's models our memory use, and results that do not depend on batch-mates."""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, PanopticFPN, SemanticSegmentor

from ...seeding import seeded
from ..heads.roi_hooks import pool_in_full_precision
from ..memory_policy import MemoryPolicy
from ..norms import has_batch_statistics


class EachAlone:
    """A mixin that runs a meta-architecture on one image at a time. List it first among the bases.

    Without ``ignore_padding``, or with trainable BN, training takes the whole batch as detectron2 does.
    """

    @configurable
    def __init__(
        self,
        *,
        ignore_padding: bool = True,
        memory_policy: MemoryPolicy = MemoryPolicy(),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        model: Any = self
        self.trains_alone = ignore_padding and not has_batch_statistics(model)
        self.memory_policy = memory_policy.suited_to(model)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        own = {
            "ignore_padding": cfg.MODEL.GN.IGNORE_PADDING,
            "memory_policy": MemoryPolicy.from_config(cfg),
        }
        return super().from_config(cfg) | own  # type: ignore[misc]

    def forward(self: Any, batched_inputs: list[dict[str, Any]]) -> Any:
        forward = super().forward  # type: ignore[misc]
        if not self.training:
            return [forward([sample])[0] for sample in batched_inputs]
        with self.memory_policy.recomputing():
            if not self.trains_alone:
                return forward(batched_inputs)
            losses = []
            for sample in batched_inputs:
                with seeded(sample.get("seed"), self.device):
                    losses.append(forward([sample]))
        return {name: torch.stack([alone[name] for alone in losses]).mean() for name in losses[0]}


@META_ARCH_REGISTRY.register()
class GNSemanticSegmentor(EachAlone, SemanticSegmentor):
    pass


@META_ARCH_REGISTRY.register()
class GNPanopticFPN(EachAlone, PanopticFPN):
    @configurable
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        pool_in_full_precision(self)
