"""Refuses norm settings that the chosen builders would ignore or misread."""

from typing import Any

from detectron2.config import CfgNode
from detectron2.modeling import BACKBONE_REGISTRY, META_ARCH_REGISTRY, GeneralizedRCNN

from ..errors import InputError
from .backbones.traits import traits_of
from .builders import META_ARCH, OURS_FOR_STOCK, Part, is_a, parts_of
from .norm_table import BATCH_NORMS, DETECTRON2_NORMS, GROUP_NORMS, NORMS

GN_DEFAULTS = {"NUM_GROUPS": 32, "CHANNELS_PER_GROUP": 0, "EPS": 1e-5, "IGNORE_PADDING": True}
RENORM_DEFAULTS = {"RENORM_R_MAX": 1.5, "RENORM_D_MAX": 0.5}
VGG_DEFAULTS = {"NORM": "GN", "WIDTH": 64, "FC_DIM": 4096}
_KNOWN_PACKAGES = ("detectron2.", "gn_plugins.")


def backbone_norm_key(cfg: CfgNode) -> str:
    """Returns the config key that sets the backbone's norm."""
    return traits_of(cfg).norm_key or "MODEL.RESNETS.NORM"


def backbone_norm(cfg: CfgNode) -> str:
    """Returns the NORM value of the config's backbone, or "" if it has no such key."""
    key = traits_of(cfg).norm_key
    if not key:
        return ""
    return cfg.MODEL[key.split(".")[1]].NORM


def unused_norm_values(cfg: CfgNode) -> dict[str, Any]:
    """Returns the defaults of the keys of GN and of BN, if no part of the model has that norm."""
    norms = {part.norm for part in parts_of(cfg)}
    values: dict[str, Any] = {}
    if "GN" not in norms and not _has_users_parts(cfg):
        values |= {
            f"MODEL.GN.{key}": GN_DEFAULTS[key] for key in ("NUM_GROUPS", "CHANNELS_PER_GROUP")
        }
    if norms.isdisjoint(BATCH_NORMS):
        values |= {f"MODEL.BN.{key}": own for key, own in {"BATCH": 0, **RENORM_DEFAULTS}.items()}
    return values


def check_norm_settings(cfg: CfgNode) -> None:
    """Raises an InputError for a norm setting that the config's builders would not honour."""
    _check_backbone(cfg)
    parts = [part for part in parts_of(cfg) if part.norm]
    for part in parts:
        if part.norm not in NORMS:
            raise InputError(
                f'{part.norm_key} is {part.norm!r}; use {", ".join(NORMS)} or "" for none.'
            )
        if part.norm not in DETECTRON2_NORMS or "KEYPOINT" in part.norm_key:
            _require_our_builder(part, f"{part.norm_key} {part.norm}")
    _check_groups(cfg, parts)
    _check_batch_statistics(cfg, parts)
    _check_filters(cfg, parts)


def _check_backbone(cfg: CfgNode) -> None:
    model = cfg.MODEL
    name = cfg.MODEL.BACKBONE.NAME
    traits = traits_of(cfg)
    for key, default in VGG_DEFAULTS.items():
        if traits.norm_key != "MODEL.VGG.NORM" and model.VGG[key] != default:
            raise InputError(f"MODEL.VGG.{key} would be ignored by {name}.")
    if traits.gives_maps:
        return
    has_heads = any(part.builder_key != "MODEL.BACKBONE.NAME" for part in parts_of(cfg))
    if has_heads or is_a(cfg, GeneralizedRCNN):
        raise InputError(
            f"{name} gives no feature maps, so it needs MODEL.META_ARCHITECTURE Classifier."
        )
    # FrozenBN is the key's default.
    if model.RESNETS.NORM not in ("", "FrozenBN", backbone_norm(cfg)):
        remedy = f"Set {traits.norm_key} instead." if traits.norm_key else "It has no norm."
        raise InputError(
            f"MODEL.RESNETS.NORM {model.RESNETS.NORM} would be ignored by {name}. {remedy}"
        )


def _check_groups(cfg: CfgNode, parts: list[Part]) -> None:
    settings = cfg.MODEL.GN
    changed = [key for key, default in GN_DEFAULTS.items() if settings[key] != default]
    if "NUM_GROUPS" in changed and "CHANNELS_PER_GROUP" in changed:
        raise InputError("Set MODEL.GN.NUM_GROUPS or MODEL.GN.CHANNELS_PER_GROUP, not both.")
    if settings.EPS <= 0:
        raise InputError(f"MODEL.GN.EPS must be above 0, not {settings.EPS}.")

    for key in changed:
        if key == "IGNORE_PADDING":
            continue  # Its other value is what every builder does anyway.
        norms = GROUP_NORMS if key == "EPS" else ("GN",)
        readers = [part for part in parts if part.norm in norms]
        # A script may have switched a shipped config to another norm.
        is_shipped = hasattr(cfg, "is_shipped") and cfg.is_shipped(f"MODEL.GN.{key}")
        if not readers and not is_shipped and not _has_users_parts(cfg):
            raise InputError(f"MODEL.GN.{key} would be ignored: no part of this model has NORM GN.")
        if settings.REGROUP:
            for part in readers:
                _require_our_builder(part, f"MODEL.GN.{key}")


def _check_batch_statistics(cfg: CfgNode, parts: list[Part]) -> None:
    settings = cfg.MODEL.BN
    for key, default in RENORM_DEFAULTS.items():
        if settings[key] != default and not any(part.norm == "BR" for part in parts):
            raise InputError(f"MODEL.BN.{key} would be ignored: no part of this model has NORM BR.")
    if not settings.BATCH:
        return
    readers = [part for part in parts if part.norm in ("BN", "BR")]
    if not readers:
        raise InputError(
            "MODEL.BN.BATCH would be ignored: no part of this model has NORM BN or BR."
        )
    for part in readers:
        _require_our_builder(part, "MODEL.BN.BATCH")
        if part.builder_key != "MODEL.BACKBONE.NAME":
            raise InputError(
                f"MODEL.BN.BATCH counts images, but {part.builder} normalises RoIs with "
                f"{part.norm}. Set SOLVER.MICRO_BATCH instead."
            )


def _check_filters(cfg: CfgNode, parts: list[Part]) -> None:
    """Weight standardization and WN both rescale the filters of our 2D convs that have a norm."""
    model = cfg.MODEL
    key = "MODEL.WEIGHT_STANDARDIZATION"
    deformable = any(model.RESNETS.DEFORM_ON_PER_STAGE)
    if deformable and (model.WEIGHT_STANDARDIZATION or model.RESNETS.NORM == "WN"):
        raise InputError(f"MODEL.RESNETS.DEFORM_ON_PER_STAGE supports neither {key} nor NORM WN.")
    if not model.WEIGHT_STANDARDIZATION:
        return
    if not traits_of(cfg).standardizes:
        raise InputError(f"{key} would be ignored by {model.BACKBONE.NAME}.")
    if not backbone_norm(cfg):
        raise InputError(
            f"{key} applies to convs that have a norm, and {backbone_norm_key(cfg)} is empty."
        )
    for part in parts:
        if part.norm == "WN":
            raise InputError(
                f"Set {key} or {part.norm_key} WN, not both: each rescales the filters."
            )
        if part.builder_key == META_ARCH:
            raise InputError(f"The head of {part.builder} does not support {key}. Set it to False.")
        _require_our_builder(part, key)


def _require_our_builder(part: Part, setting: str) -> None:
    if part.builder in OURS_FOR_STOCK:
        raise InputError(
            f"detectron2's {part.builder} does not support {setting}. "
            f"Set {part.builder_key} {OURS_FOR_STOCK[part.builder]}."
        )


def _has_users_parts(cfg: CfgNode) -> bool:
    """Whether the backbone or the meta-architecture is the user's, which may read any key."""
    for registry, name in (
        (BACKBONE_REGISTRY, cfg.MODEL.BACKBONE.NAME),
        (META_ARCH_REGISTRY, cfg.MODEL.META_ARCHITECTURE),
    ):
        if name in registry and not registry.get(name).__module__.startswith(_KNOWN_PACKAGES):
            return True
    return False
