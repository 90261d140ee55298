"""Our models. Importing this package registers them with detectron2."""

from .anchors import RoundedAnchorGenerator
from .backbones.fpn import GNFPN, build_gn_fpn, build_gn_resnet_fpn_backbone
from .backbones.i3d import build_i3d_backbone
from .backbones.mlp import build_mlp_backbone
from .backbones.resnet import (
    GNBasicBlock,
    GNBottleneckBlock,
    GNResNet,
    GNStem,
    build_gn_resnet_backbone,
)
from .backbones.timm_fpn import build_timm_fpn_backbone
from .backbones.traits import register_backbone
from .backbones.vgg import build_vgg_backbone
from .batched.roi_heads import GNRes5ROIHeads, GNStandardROIHeads
from .batched.rpn import GNRPN
from .heads import GNConvFCHead, GNKeypointHead, GNMaskHead, GNSemSegFPNHead
from .meta_arch.classifier import Classifier
from .meta_arch.each_alone import EachAlone, GNPanopticFPN, GNRetinaNet, GNSemanticSegmentor
from .meta_arch.rcnn import GNGeneralizedRCNN
from .norm_table import group_norm, register_norm
from .norms import norm_2d
from .regroup import regroup

__all__ = [
    "GNFPN",
    "GNRPN",
    "Classifier",
    "EachAlone",
    "GNBasicBlock",
    "GNBottleneckBlock",
    "GNConvFCHead",
    "GNGeneralizedRCNN",
    "GNKeypointHead",
    "GNMaskHead",
    "GNPanopticFPN",
    "GNRes5ROIHeads",
    "GNResNet",
    "GNRetinaNet",
    "GNSemSegFPNHead",
    "GNSemanticSegmentor",
    "GNStandardROIHeads",
    "GNStem",
    "RoundedAnchorGenerator",
    "build_gn_fpn",
    "build_gn_resnet_backbone",
    "build_gn_resnet_fpn_backbone",
    "build_i3d_backbone",
    "build_mlp_backbone",
    "build_timm_fpn_backbone",
    "build_vgg_backbone",
    "group_norm",
    "norm_2d",
    "register_backbone",
    "register_norm",
    "regroup",
]
