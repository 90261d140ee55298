"""The semantic head of Panoptic FPN with our norms."""

from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import SEM_SEG_HEADS_REGISTRY
from detectron2.modeling.meta_arch.semantic_seg import SemSegFPNHead
from torch import Tensor

from ..convs import replace_convs
from ..norms import norm_2d, require_divisible


@SEM_SEG_HEADS_REGISTRY.register()
class GNSemSegFPNHead(SemSegFPNHead):
    @configurable
    def __init__(
        self, input_shape: dict[str, ShapeSpec], *, standardize: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(input_shape, **kwargs)
        require_divisible(self, "sem_seg_head")
        replace_convs(self, standardize)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        return super().from_config(cfg, input_shape) | {
            "norm": norm_2d(cfg, cfg.MODEL.SEM_SEG_HEAD.NORM),
            "standardize": cfg.MODEL.WEIGHT_STANDARDIZATION,
        }

    def losses(self, predictions: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Without any labelled pixel, the mean over them would be NaN."""
        unlabelled = (targets == self.ignore_value).all()
        losses = super().losses(predictions, targets.masked_fill(unlabelled, 0))
        return {name: loss * ~unlabelled for name, loss in losses.items()}
