"""Each model from raw pixels to final outputs in tensor ops alone, so one trace fits any input."""

from detectron2.config import CfgNode
from detectron2.modeling import GeneralizedRCNN, RetinaNet
from detectron2.modeling.proposal_generator import RPN
from torch import Tensor, nn

from ...errors import InputError
from ...modeling import Classifier, GNGeneralizedRCNN, GNRetinaNet
from ...modeling.backbones.traits import traits_of
from ...modeling.batching import KNOWN_ROI_HEADS
from ...modeling.memory_policy import MemoryPolicy
from ...ops.group_norm import plain_group_norm
from ..subject import Subject
from .classifier import ImageGraph, VideoGraph
from .detector import DetectorGraph, RCNNGraph, RetinaNetGraph

Graph = DetectorGraph | ImageGraph | VideoGraph


class PlainGroupNorm(nn.Module):
    """In ONNX this becomes an instance norm over the groups, which beat means and pooling."""

    def __init__(self, norm: nn.GroupNorm) -> None:
        super().__init__()
        self.groups = norm.num_groups
        self.eps = norm.eps
        self.weight = norm.weight
        self.bias = norm.bias

    def forward(self, x: Tensor, residual: Tensor | None = None, relu: bool = False) -> Tensor:
        return plain_group_norm(x, self.weight, self.bias, residual, self.groups, self.eps, relu)


def graph_of(subject: Subject) -> Graph:
    """Returns a traceable module around a copy of the model, in torch's plainest ops.

    It takes one RGB uint8 image (H, W, 3) or video (T, H, W, 3), and has the attributes
    ``input_name`` and ``output_names``.
    """
    graph_class = _graph_class(subject.cfg, subject.model)
    model = subject.folded_model()
    for parent in list(model.modules()):
        if hasattr(parent, "memory_policy"):
            vars(parent)["memory_policy"] = MemoryPolicy("none", channels_last=False)
        for name, child in list(parent.named_children()):
            if isinstance(child, nn.GroupNorm):
                setattr(parent, name, PlainGroupNorm(child))
    return graph_class(subject.cfg, model).eval()


def _graph_class(cfg: CfgNode, model: nn.Module) -> type[Graph]:
    # Exact types, since a subclass may do anything.
    if (
        type(model) in (GeneralizedRCNN, GNGeneralizedRCNN)
        and type(model.proposal_generator) is RPN
        and type(model.roi_heads) in KNOWN_ROI_HEADS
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
