"""detectron2's FPN with our norms."""

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN
from detectron2.modeling.backbone.fpn import LastLevelMaxPool

from .convs import adopt_convs
from .norms import norm_2d, require_divisible
from .resnet import build_gn_resnet_backbone


@BACKBONE_REGISTRY.register()
def build_gn_resnet_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    settings = cfg.MODEL.FPN
    backbone = FPN(
        bottom_up=build_gn_resnet_backbone(cfg, input_shape, prefix="backbone.bottom_up"),
        in_features=settings.IN_FEATURES,
        out_channels=settings.OUT_CHANNELS,
        norm=norm_2d(cfg, settings.NORM),
        top_block=LastLevelMaxPool() if "res5" in settings.IN_FEATURES else None,
        fuse_type=settings.FUSE_TYPE,
    )
    require_divisible(backbone, "backbone")
    adopt_convs(backbone, cfg)
    return backbone
