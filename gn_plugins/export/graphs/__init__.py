"""Each model from raw pixels to final outputs in tensor ops alone, so one trace fits any input."""

from detectron2.config import CfgNode
from detectron2.modeling import GeneralizedRCNN, RetinaNet
from detectron2.modeling.proposal_generator import RPN
from detectron2.modeling.roi_heads import Res5ROIHeads, StandardROIHeads
from torch import nn

from ...errors import InputError
from ...modeling import (
    GNRPN,
    Classifier,
    GNGeneralizedRCNN,
    GNRes5ROIHeads,
    GNRetinaNet,
    GNStandardROIHeads,
)
from ...modeling.backbones.traits import traits_of
from ...modeling.memory_policy import MemoryPolicy
from ..subject import Subject
from .classifier import ImageGraph, VideoGraph
from .detector import DetectorGraph, RCNNGraph, RetinaNetGraph

Graph = DetectorGraph | ImageGraph | VideoGraph
_ROI_HEADS = (StandardROIHeads, GNStandardROIHeads, Res5ROIHeads, GNRes5ROIHeads)


def graph_of(subject: Subject) -> Graph:
    """Returns a traceable module around a copy of the model, in torch's plainest ops.

    It takes one RGB uint8 image (H, W, 3) or video (T, H, W, 3), and has the attributes
    ``input_name`` and ``output_names``.
    """
    graph_class = _graph_class(subject.cfg, subject.model)
    model = subject.folded_model()
    for part in model.modules():
        if hasattr(part, "memory_policy"):
            vars(part)["memory_policy"] = MemoryPolicy("none", channels_last=False)
    return graph_class(subject.cfg, model).eval()


def _graph_class(cfg: CfgNode, model: nn.Module) -> type[Graph]:
    # Exact types, since a subclass may do anything.
    if (
        type(model) in (GeneralizedRCNN, GNGeneralizedRCNN)
        and type(model.proposal_generator) in (RPN, GNRPN)
        and type(model.roi_heads) in _ROI_HEADS
        and not cfg.MODEL.KEYPOINT_ON
    ):
        return RCNNGraph
    if type(model) in (RetinaNet, GNRetinaNet):
        return RetinaNetGraph
    if type(model) is Classifier:
        if traits_of(cfg).input == "image" and not cfg.INPUT.SMALL_IMAGES:
            return ImageGraph
        if traits_of(cfg).input == "video":
            return VideoGraph
    raise InputError(
        "This format takes Faster and Mask R-CNN, RetinaNet, I3D, and image classifiers without "
        "INPUT.SMALL_IMAGES. It does not support cascades, keypoints or heads of your own. "
        "Use --format hub."
    )
