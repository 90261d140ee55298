"""Refuses norm settings that the chosen builders would ignore or misread."""

from collections.abc import Iterator
from dataclasses import dataclass

from detectron2.config import CfgNode

from ..errors import InputError

GROUP_NORMS = ("GN", "LN", "IN")
DETECTRON2_NORMS = ("", "BN", "FrozenBN", "SyncBN", "nnSyncBN", "naiveSyncBN", "naiveSyncBN_N")
GN_DEFAULTS = {"NUM_GROUPS": 32, "CHANNELS_PER_GROUP": 0, "EPS": 1e-5, "IGNORE_PADDING": True}
RENORM_DEFAULTS = {"RENORM_R_MAX": 1.5, "RENORM_D_MAX": 0.5}
VGG_DEFAULTS = {"NORM": "GN", "WIDTH": 64, "FC_DIM": 4096}
VGG_BACKBONE, MLP_BACKBONE, I3D_BACKBONE = "build_vgg_backbone", "build_mlp_backbone", "build_i3d_backbone"

_ONLY_OURS = ("LN", "IN", "BR", "WN")

# detectron2's builders fix GN at 32 groups and eps 1e-5, and have no LN or IN in the paper's sense.
OURS_FOR_STOCK = {
    "build_resnet_backbone": "build_gn_resnet_backbone",
    "build_resnet_fpn_backbone": "build_gn_resnet_fpn_backbone",
    "Res5ROIHeads": "GNRes5ROIHeads",
    "FastRCNNConvFCHead": "GNConvFCHead",
    "MaskRCNNConvUpsampleHead": "GNMaskHead",
}


@dataclass(frozen=True)
class _Part:
    norm_key: str
    norm: str
    builder_key: str
    builder: str


def backbone_norm_key(cfg: CfgNode) -> str:
    """The key that sets the backbone's norm."""
    return "MODEL.VGG.NORM" if cfg.MODEL.BACKBONE.NAME == VGG_BACKBONE else "MODEL.RESNETS.NORM"


def backbone_norm(cfg: CfgNode) -> str:
    """The backbone's NORM string, whichever backbone it is."""
    by_backbone = {VGG_BACKBONE: cfg.MODEL.VGG.NORM, MLP_BACKBONE: ""}
    return by_backbone.get(cfg.MODEL.BACKBONE.NAME, cfg.MODEL.RESNETS.NORM)


def heads_use_gn(cfg: CfgNode) -> bool:
    """Whether GN would remain if the backbone had another norm."""
    return any(part.norm == "GN" and part.norm_key != backbone_norm_key(cfg) for part in _parts(cfg))


def check_norm_settings(cfg: CfgNode) -> None:
    _check_backbone(cfg)
    parts = list(_parts(cfg))
    for part in parts:
        if part.norm not in GROUP_NORMS + _ONLY_OURS + DETECTRON2_NORMS:
            raise InputError(
                f"{part.norm_key} is {part.norm!r}; "
                'use GN, LN, IN, BN, BR, WN, FrozenBN, SyncBN or "" for none.'
            )
        if part.norm in _ONLY_OURS:
            _require_our_builder(part, f"{part.norm_key} {part.norm}")
    _check_groups(cfg, parts)
    _check_batch_statistics(cfg, parts)
    _check_filters(cfg, parts)


def _check_backbone(cfg: CfgNode) -> None:
    model, name = cfg.MODEL, cfg.MODEL.BACKBONE.NAME
    for key, default in VGG_DEFAULTS.items():
        if name != VGG_BACKBONE and model.VGG[key] != default:
            raise InputError(f"MODEL.VGG.{key} would be ignored by {name}.")
    if name not in (VGG_BACKBONE, MLP_BACKBONE):
        return
    if model.META_ARCHITECTURE != "Classifier":
        raise InputError(f"{name} gives no feature maps, so it needs MODEL.META_ARCHITECTURE Classifier.")
    # FrozenBN is the key's default.
    if model.RESNETS.NORM not in ("", "FrozenBN", backbone_norm(cfg)):
        remedy = "Set MODEL.VGG.NORM instead." if name == VGG_BACKBONE else "The MLP has no norm."
        raise InputError(f"MODEL.RESNETS.NORM {model.RESNETS.NORM} would be ignored by {name}. {remedy}")


def _check_groups(cfg: CfgNode, parts: list[_Part]) -> None:
    settings = cfg.MODEL.GN
    changed = [key for key, default in GN_DEFAULTS.items() if settings[key] != default]
    if "NUM_GROUPS" in changed and "CHANNELS_PER_GROUP" in changed:
        raise InputError("Set MODEL.GN.NUM_GROUPS or MODEL.GN.CHANNELS_PER_GROUP, not both.")
    if settings.EPS <= 0:
        raise InputError(f"MODEL.GN.EPS must be above 0, not {settings.EPS}.")

    for key in changed:
        if key == "IGNORE_PADDING":
            continue  # Its other value is what every builder does anyway.
        readers = [part for part in parts if part.norm in (GROUP_NORMS if key == "EPS" else ("GN",))]
        if not readers:
            raise InputError(f"MODEL.GN.{key} would be ignored: no part of this model has NORM GN.")
        for part in readers:
            _require_our_builder(part, f"MODEL.GN.{key}")


def _check_batch_statistics(cfg: CfgNode, parts: list[_Part]) -> None:
    settings = cfg.MODEL.BN
    for key, default in RENORM_DEFAULTS.items():
        if settings[key] != default and not any(part.norm == "BR" for part in parts):
            raise InputError(f"MODEL.BN.{key} would be ignored: no part of this model has NORM BR.")
    if not settings.BATCH:
        return
    readers = [part for part in parts if part.norm in ("BN", "BR")]
    if not readers:
        raise InputError("MODEL.BN.BATCH would be ignored: no part of this model has NORM BN or BR.")
    for part in readers:
        _require_our_builder(part, "MODEL.BN.BATCH")
        if part.builder_key != "MODEL.BACKBONE.NAME":
            raise InputError(
                f"MODEL.BN.BATCH counts images, but {part.builder} normalises RoIs with {part.norm}. "
                "Set SOLVER.MICRO_BATCH instead."
            )


def _check_filters(cfg: CfgNode, parts: list[_Part]) -> None:
    """Weight standardization and WN both rescale the filters of our 2D convs that have a norm."""
    model, key = cfg.MODEL, "MODEL.WEIGHT_STANDARDIZATION"
    deformable = any(model.RESNETS.DEFORM_ON_PER_STAGE)
    if deformable and (model.WEIGHT_STANDARDIZATION or model.RESNETS.NORM == "WN"):
        raise InputError(f"MODEL.RESNETS.DEFORM_ON_PER_STAGE would follow neither {key} nor NORM WN.")
    if not model.WEIGHT_STANDARDIZATION:
        return
    if model.BACKBONE.NAME in (I3D_BACKBONE, MLP_BACKBONE):
        raise InputError(f"{key} would be ignored by {model.BACKBONE.NAME}.")
    if not backbone_norm(cfg):
        raise InputError(f"{key} applies to convs that have a norm, and {backbone_norm_key(cfg)} is empty.")
    for part in parts:
        if part.norm == "WN":
            raise InputError(f"Set {key} or {part.norm_key} WN, not both: each rescales the filters.")
        if part.norm:
            _require_our_builder(part, key)


def _require_our_builder(part: _Part, setting: str) -> None:
    if part.builder in OURS_FOR_STOCK:
        raise InputError(
            f"detectron2's {part.builder} would not follow {setting}. "
            f"Set {part.builder_key} {OURS_FOR_STOCK[part.builder]}."
        )


def _parts(cfg: CfgNode) -> Iterator[_Part]:
    """Each part of the configured model that has norm layers to build."""
    model = cfg.MODEL

    def part(norm_node: str, builder_node: str) -> _Part:
        norm, builder = model[norm_node].NORM, model[builder_node].NAME
        return _Part(f"MODEL.{norm_node}.NORM", norm, f"MODEL.{builder_node}.NAME", builder)

    if model.BACKBONE.NAME != MLP_BACKBONE:
        yield part("VGG" if model.BACKBONE.NAME == VGG_BACKBONE else "RESNETS", "BACKBONE")
    if "fpn" in model.BACKBONE.NAME:
        yield part("FPN", "BACKBONE")
    if model.META_ARCHITECTURE == "Classifier":
        return
    if "Res5" in model.ROI_HEADS.NAME:
        yield part("RESNETS", "ROI_HEADS")
    elif model.ROI_BOX_HEAD.NUM_CONV:
        yield part("ROI_BOX_HEAD", "ROI_BOX_HEAD")
    if model.MASK_ON and model.ROI_MASK_HEAD.NUM_CONV:
        yield part("ROI_MASK_HEAD", "ROI_MASK_HEAD")
