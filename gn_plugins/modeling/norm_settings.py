"""Refuses norm settings that the chosen builders would ignore or misread."""

from collections.abc import Iterator
from dataclasses import dataclass

from detectron2.config import CfgNode

from ..errors import InputError

GROUP_NORMS = ("GN", "LN", "IN")
DETECTRON2_NORMS = ("", "BN", "FrozenBN", "SyncBN", "nnSyncBN", "naiveSyncBN", "naiveSyncBN_N")
GN_DEFAULTS = {"NUM_GROUPS": 32, "CHANNELS_PER_GROUP": 0, "EPS": 1e-5, "IGNORE_PADDING": True}

# detectron2's builders fix GN at 32 groups and eps 1e-5, and have no LN or IN in the paper's sense.
_OURS_FOR_STOCK = {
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


def check_norm_settings(cfg: CfgNode) -> None:
    settings = cfg.MODEL.GN
    changed = [key for key, default in GN_DEFAULTS.items() if settings[key] != default]
    if "NUM_GROUPS" in changed and "CHANNELS_PER_GROUP" in changed:
        raise InputError("Set MODEL.GN.NUM_GROUPS or MODEL.GN.CHANNELS_PER_GROUP, not both.")
    if settings.EPS <= 0:
        raise InputError(f"MODEL.GN.EPS must be above 0, not {settings.EPS}.")

    parts = list(_parts(cfg))
    for part in parts:
        if part.norm not in GROUP_NORMS + DETECTRON2_NORMS:
            raise InputError(
                f'{part.norm_key} is {part.norm!r}; use GN, LN, IN, BN, FrozenBN, SyncBN or "" for none.'
            )
        if part.norm in ("LN", "IN"):
            _require_our_builder(part, f"{part.norm_key} {part.norm}")

    for key in changed:
        if key == "IGNORE_PADDING":
            continue  # Its other value is what every builder does anyway.
        readers = [part for part in parts if part.norm in (GROUP_NORMS if key == "EPS" else ("GN",))]
        if not readers:
            raise InputError(f"MODEL.GN.{key} would be ignored: no part of this model has NORM GN.")
        for part in readers:
            _require_our_builder(part, f"MODEL.GN.{key}")


def _require_our_builder(part: _Part, setting: str) -> None:
    if part.builder in _OURS_FOR_STOCK:
        raise InputError(
            f"detectron2's {part.builder} would not follow {setting}. "
            f"Set {part.builder_key} {_OURS_FOR_STOCK[part.builder]}."
        )


def _parts(cfg: CfgNode) -> Iterator[_Part]:
    """Each part of the configured model that has norm layers to build."""
    model = cfg.MODEL

    def part(norm_node: str, builder_node: str) -> _Part:
        norm, builder = model[norm_node].NORM, model[builder_node].NAME
        return _Part(f"MODEL.{norm_node}.NORM", norm, f"MODEL.{builder_node}.NAME", builder)

    yield part("RESNETS", "BACKBONE")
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
