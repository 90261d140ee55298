"""detectron2's other models, with our memory use and results that do not depend on the batch."""

from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.layers import get_norm
from detectron2.modeling import (
    META_ARCH_REGISTRY,
    Backbone,
    PanopticFPN,
    RetinaNet,
    SemanticSegmentor,
)
from detectron2.modeling.meta_arch.retinanet import RetinaNetHead
from torch import Tensor

from ...seeding import seeded
from ..builders import parts_of, with_our_builders
from ..norm_settings import GN_DEFAULTS
from ..norm_table import DETECTRON2_NORMS
from ..norms import norm_2d
from .base import GNModel, Inputs, Losses, mean_losses


class EachAlone(GNModel):
    """A mixin that runs a meta-architecture on one image at a time. List it first among the bases.

    Without ``ignore_padding``, or with trainable BN, training takes the whole batch as detectron2
    does.
    """

    @configurable
    def __init__(self: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.backbone.register_forward_pre_hook(self._arrange_images)

    def _arrange_images(self: Any, _: Backbone, inputs: tuple[Tensor]) -> Tensor:
        """A hook, since not every one of these models has a ``preprocess_image``."""
        return self.memory_policy.arrange(*inputs)

    def forward(self: Any, batched_inputs: Inputs) -> Losses | list[dict]:
        forward = super().forward  # type: ignore[misc]
        if not self.training:
            return [forward([sample])[0] for sample in batched_inputs]
        self._require_settings_obeyed()
        with self.memory_policy.recomputing():
            if not self.trains_alone:
                return forward(batched_inputs)
            losses = []
            for sample in batched_inputs:
                with seeded(sample.get("seed"), self.device):
                    losses.append(forward([sample]))
        return mean_losses(losses)


@META_ARCH_REGISTRY.register()
class GNSemanticSegmentor(EachAlone, SemanticSegmentor):
    """detectron2's ``SemanticSegmentor``, run on one image at a time."""


@META_ARCH_REGISTRY.register()
class GNPanopticFPN(EachAlone, PanopticFPN):
    """detectron2's ``PanopticFPN``, run on one image at a time."""


@META_ARCH_REGISTRY.register()
class GNRetinaNet(EachAlone, RetinaNet):
    """detectron2's ``RetinaNet`` with our norms in its head, run on one image at a time."""

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        model = cfg.MODEL
        name = model.RETINANET.NORM
        # detectron2's head has its own BN, with statistics for each level.
        if not name or (name != "GN" and name in DETECTRON2_NORMS):
            return super().from_config(cfg)
        # detectron2 0.6 cannot build the head with GN, so it builds a small one that is replaced.
        cfg = with_our_builders(cfg)
        headless = cfg.clone()
        headless.MODEL.RETINANET.update(NORM="", NUM_CONVS=1)
        if not any(part.norm == "GN" for part in parts_of(headless)):
            # Other values would be refused as unused.
            headless.MODEL.GN.update(GN_DEFAULTS | {"IGNORE_PADDING": model.GN.IGNORE_PADDING})
        options = super().from_config(headless)
        levels = [
            options["backbone"].output_shape()[level] for level in model.RETINANET.IN_FEATURES
        ]
        norm = norm_2d(cfg, name, "RetinaNet's head")
        head_options = RetinaNetHead.from_config(cfg, levels)
        # The head first tries its norm on one channel, to see the type.
        head_options["norm"] = lambda channels: get_norm(norm, channels) if channels > 1 else None
        return options | {"head": RetinaNetHead(**head_options)}

    def _ema_update(
        self, name: str, value: float, initial_value: float, momentum: float = 0.9
    ) -> float:
        """Alone, an image's loss is divided by its own count of positives, not a running mean."""
        if self.trains_alone:
            return value
        return super()._ema_update(name, value, initial_value, momentum)
