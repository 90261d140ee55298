"""Our models. Importing this package registers them with detectron2."""

from .classifier import Classifier
from .fpn import build_gn_resnet_fpn_backbone
from .i3d import build_i3d_backbone
from .rcnn import GNGeneralizedRCNN
from .resnet import build_gn_resnet_backbone
from .roi_heads import GNConvFCHead, GNMaskHead, GNRes5ROIHeads
from .vgg import build_vgg_backbone

__all__ = [
    "Classifier",
    "GNConvFCHead",
    "GNGeneralizedRCNN",
    "GNMaskHead",
    "GNRes5ROIHeads",
    "build_gn_resnet_backbone",
    "build_gn_resnet_fpn_backbone",
    "build_i3d_backbone",
    "build_vgg_backbone",
]
