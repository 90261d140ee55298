"""The anchors of torchvision's detectors."""

from typing import Any

from detectron2.modeling.anchor_generator import ANCHOR_GENERATOR_REGISTRY, DefaultAnchorGenerator
from torch import Tensor


@ANCHOR_GENERATOR_REGISTRY.register()
class RoundedAnchorGenerator(DefaultAnchorGenerator):
    """detectron2's anchors, with their corners rounded to whole pixels."""

    def generate_cell_anchors(self, *args: Any) -> Tensor:
        return super().generate_cell_anchors(*args).round()
