"""Which parts a config names, and which of ours stand in for detectron2's."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from operator import getitem

from detectron2.config import CfgNode
from detectron2.modeling import (
    META_ARCH_REGISTRY,
    GeneralizedRCNN,
    PanopticFPN,
    RetinaNet,
    SemanticSegmentor,
)

from .backbones.traits import traits_of
from .norm_table import WIDE_GN

META_ARCH = "MODEL.META_ARCHITECTURE"
# detectron2's builders fix GN at 32 groups and eps 1e-5, and have no LN or IN in the paper's sense.
OURS_FOR_STOCK = {
    "build_resnet_backbone": "build_gn_resnet_backbone",
    "build_resnet_fpn_backbone": "build_gn_resnet_fpn_backbone",
    "build_retinanet_resnet_fpn_backbone": "build_gn_retinanet_resnet_fpn_backbone",
    "RPN": "GNRPN",
    "StandardROIHeads": "GNStandardROIHeads",
    "Res5ROIHeads": "GNRes5ROIHeads",
    "FastRCNNConvFCHead": "GNConvFCHead",
    "MaskRCNNConvUpsampleHead": "GNMaskHead",
    "KRCNNConvDeconvUpsampleHead": "GNKeypointHead",
    "SemSegFPNHead": "GNSemSegFPNHead",
    "GeneralizedRCNN": "GNGeneralizedRCNN",
    "RetinaNet": "GNRetinaNet",
    "SemanticSegmentor": "GNSemanticSegmentor",
    "PanopticFPN": "GNPanopticFPN",
}
JITTERED_BOXES = "MODEL.ROI_HEADS.JITTERED_BOXES"
IOU_SCORES = "MODEL.ROI_HEADS.IOU_SCORES"
# Options that only detectron2's own RoI heads have. The last two are of its main branch.
OTHER_LOSSES = ("train_on_pred_boxes", "use_fed_loss", "use_sigmoid_ce")


@dataclass(frozen=True)
class Part:
    """A part of a model: its norm and its builder, each with the key that names it."""

    norm_key: str
    norm: str
    builder_key: str
    builder: str


def is_a(cfg: CfgNode, kind: type) -> bool:
    """Whether the config's meta-architecture is ``kind`` or derives from it."""
    name = cfg.MODEL.META_ARCHITECTURE
    if name not in META_ARCH_REGISTRY:
        return False
    built = META_ARCH_REGISTRY.get(name)
    return isinstance(built, type) and issubclass(built, kind)


def parts_of(cfg: CfgNode) -> Iterator[Part]:
    """Yields each part of the configured model that is known to have norm layers."""
    model = cfg.MODEL

    def part(norm_node: str, builder_node: str) -> Part:
        return Part(
            f"MODEL.{norm_node}.NORM",
            model[norm_node].NORM,
            f"MODEL.{builder_node}.NAME",
            model[builder_node].NAME,
        )

    norm_key = traits_of(cfg).norm_key
    if norm_key:
        yield part(norm_key.split(".")[1], "BACKBONE")
    if "fpn" in model.BACKBONE.NAME:
        yield part("FPN", "BACKBONE")
    if is_a(cfg, RetinaNet):
        yield Part("MODEL.RETINANET.NORM", model.RETINANET.NORM, META_ARCH, model.META_ARCHITECTURE)
    if is_a(cfg, SemanticSegmentor) or is_a(cfg, PanopticFPN):
        yield part("SEM_SEG_HEAD", "SEM_SEG_HEAD")
    if not is_a(cfg, GeneralizedRCNN):
        return
    if "Res5" in model.ROI_HEADS.NAME:
        yield part("RESNETS", "ROI_HEADS")
    elif model.ROI_BOX_HEAD.NUM_CONV:
        yield part("ROI_BOX_HEAD", "ROI_BOX_HEAD")
    if model.MASK_ON and model.ROI_MASK_HEAD.NUM_CONV:
        yield part("ROI_MASK_HEAD", "ROI_MASK_HEAD")
    if model.KEYPOINT_ON:
        yield part("ROI_KEYPOINT_HEAD", "ROI_KEYPOINT_HEAD")


def our_builders(cfg: CfgNode) -> dict[str, str]:
    """Returns the values that put our builders in place of detectron2's, for the same model."""
    parts = list(parts_of(cfg))
    resnet = cfg.MODEL.RESNETS
    names = {META_ARCH: cfg.MODEL.META_ARCHITECTURE}
    if is_a(cfg, GeneralizedRCNN):
        names["MODEL.PROPOSAL_GENERATOR.NAME"] = cfg.MODEL.PROPOSAL_GENERATOR.NAME
        names["MODEL.ROI_HEADS.NAME"] = cfg.MODEL.ROI_HEADS.NAME
    if cfg.MODEL.GN.REGROUP and any(part.norm in ("GN", WIDE_GN) for part in parts):
        names |= {part.builder_key: part.builder for part in parts}
    # detectron2's C4 head is three plain bottlenecks whatever these say. Its LN is another norm.
    has_other_res5 = resnet.DEPTH < 50 or resnet.RES5_DILATION != 1
    for part in parts:
        if part.norm == "LN" or (part.builder == "Res5ROIHeads" and has_other_res5):
            names.pop(part.builder_key, None)
    return {key: OURS_FOR_STOCK[name] for key, name in names.items() if name in OURS_FOR_STOCK}


def with_our_builders(cfg: CfgNode) -> CfgNode:
    """Returns a copy of ``cfg`` with the values of ``our_builders``."""
    cfg = cfg.clone()
    for key, builder in our_builders(cfg).items():
        *sections, name = key.split(".")
        reduce(getitem, sections, cfg)[name] = builder
    return cfg


def inapplicable_settings(cfg: CfgNode) -> dict[str, int]:
    """Returns JITTERED_BOXES and IOU_SCORES as off, each if the config's model would refuse it."""
    off = {JITTERED_BOXES: 0, IOU_SCORES: False}
    if not is_a(cfg, GeneralizedRCNN):
        return off
    model = with_our_builders(cfg).MODEL
    if model.PROPOSAL_GENERATOR.NAME == "GNRPN":
        del off[JITTERED_BOXES]
    heads = [model.ROI_HEADS.NAME]
    if "Res5" not in model.ROI_HEADS.NAME:
        heads.append(OURS_FOR_STOCK.get(model.ROI_BOX_HEAD.NAME, model.ROI_BOX_HEAD.NAME))
    if model.MASK_ON:
        heads.append(OURS_FOR_STOCK.get(model.ROI_MASK_HEAD.NAME, model.ROI_MASK_HEAD.NAME))
    has_other_losses = any(model.ROI_BOX_HEAD.get(name.upper()) for name in OTHER_LOSSES)
    if set(heads) <= set(OURS_FOR_STOCK.values()) and not (model.KEYPOINT_ON or has_other_losses):
        del off[IOU_SCORES]
    return off
