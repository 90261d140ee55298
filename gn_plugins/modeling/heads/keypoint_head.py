"""Keypoint R-CNN's head, which has no norm in detectron2."""

from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.layers import Conv2d, ShapeSpec, get_norm
from detectron2.modeling import ROI_KEYPOINT_HEAD_REGISTRY
from detectron2.modeling.roi_heads import KRCNNConvDeconvUpsampleHead

from ..convs import replace_convs
from ..norm_table import NormFactory
from ..norms import norm_2d, require_divisible


@ROI_KEYPOINT_HEAD_REGISTRY.register()
class GNKeypointHead(KRCNNConvDeconvUpsampleHead):
    @configurable
    def __init__(
        self,
        input_shape: ShapeSpec,
        *,
        conv_norm: NormFactory | str = "",
        standardize: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(input_shape, **kwargs)
        for conv in self.children():
            if conv_norm and isinstance(conv, Conv2d):
                conv.norm, conv.bias = get_norm(conv_norm, conv.out_channels), None
        require_divisible(self, "roi_heads.keypoint_head")
        replace_convs(self, standardize)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        return super().from_config(cfg, input_shape) | {
            "conv_norm": norm_2d(cfg, cfg.MODEL.ROI_KEYPOINT_HEAD.NORM),
            "standardize": cfg.MODEL.WEIGHT_STANDARDIZATION,
        }
