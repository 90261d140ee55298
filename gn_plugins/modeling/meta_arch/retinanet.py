"""RetinaNet with our norms in its head."""

from typing import Any

from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY, RetinaNet
from detectron2.modeling.meta_arch.retinanet import RetinaNetHead

from ..builders import parts_of
from ..norm_settings import GN_DEFAULTS
from ..norm_table import NORMS
from ..norms import norm_2d, require_divisible
from .each_alone import EachAlone


@META_ARCH_REGISTRY.register()
class GNRetinaNet(EachAlone, RetinaNet):
    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        model, name = cfg.MODEL, cfg.MODEL.RETINANET.NORM
        if not name or (
            name != "GN" and NORMS[name].in_detectron2
        ):  # Its BN has statistics for each level.
            return super().from_config(cfg)
        # detectron2 0.6 cannot build its own head with GN, so it gets a config with an empty one to build.
        headless = cfg.clone()
        headless.MODEL.RETINANET.update(NORM="", NUM_CONVS=1)
        if not any(
            part.norm == "GN" for part in parts_of(headless)
        ):  # They would be refused as unused.
            headless.MODEL.GN.update(GN_DEFAULTS | {"IGNORE_PADDING": model.GN.IGNORE_PADDING})
        options = super().from_config(headless)
        levels = [
            options["backbone"].output_shape()[level] for level in model.RETINANET.IN_FEATURES
        ]
        head = RetinaNetHead(
            **RetinaNetHead.from_config(cfg, levels) | {"norm": norm_2d(cfg, name)}
        )
        require_divisible(head, "head")
        return options | {"head": head}

    def _ema_update(
        self, name: str, value: float, initial_value: float, momentum: float = 0.9
    ) -> float:
        """Alone, an image's loss is divided by its own count of positive anchors, not by a running mean."""
        return (
            value
            if self.trains_alone
            else super()._ema_update(name, value, initial_value, momentum)
        )
