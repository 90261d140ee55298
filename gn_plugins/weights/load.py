"""Fills a model with weights, or says why they do not fit."""

import re
from collections import defaultdict

from detectron2.config import CfgNode
from torch import Tensor, nn

from ..errors import InputError, capped
from ..modeling.norm_settings import GN_DEFAULTS, backbone_norm, backbone_norm_key, heads_use_gn
from ..modeling.norm_table import WIDE_GN
from .contents import MLP, RESNET, VGG, Weights, backbone_kind, count_classes, norm_kind
from .filters import require_same_standardization, require_same_weight_norms
from .inflate import inflate
from .provenance import group_norms
from .rename import any_match, canonical_tensors, is_resnet

Tensors = dict[str, Tensor]

_FPN = "FPN"
# Each part is loaded whole or not at all. The first pattern that matches names a tensor's part.
_PARTS = {
    RESNET: r"(stem|res\d)\.",
    VGG: r"backbone\.(conv\d_\d|fc\d)\.",
    MLP: r"backbone\.layers\.",
    _FPN: r"backbone\.",
    "classifier": r"linear\.",
    "RPN": r"proposal_generator\.",
    "box head": r"roi_heads\.box_head\.",
    "box predictor": r"roi_heads\.box_predictor\.",
    "mask predictor": r"roi_heads\.mask_head\.predictor\.",
    "mask head": r"roi_heads\.mask_head\.",
    "keypoint head": r"roi_heads\.keypoint_head\.",
    "dense predictor": r"head\.cls_score\.",
    "dense head": r"head\.",
    "semantic predictor": r"sem_seg_head\.predictor\.",
    "semantic head": r"sem_seg_head\.",
    "other layers": "",
}
# Each predictor, and the part whose output it reads.
_PREDICTORS = {
    "classifier": RESNET,
    "box predictor": "box head",
    "mask predictor": "mask head",
    "dense predictor": "dense head",
    "semantic predictor": "semantic head",
}
_USUAL_GROUP_NORM = {"groups": 32, "eps": 1e-5}


def load_weights(
    model: nn.Module, weights: Weights, cfg: CfgNode, *, evaluating: bool
) -> list[str]:
    """Copy the weights into the model, and return what to tell the user. A refusal changes nothing."""
    if _is_of_this_model(weights, model, cfg):
        return _load_exactly(model, weights, cfg, evaluating)
    targets = canonical_tensors(model.state_dict())
    _require_same_backbone(weights, targets)
    _require_same_norm(weights, targets, cfg)
    require_same_standardization(weights, cfg)
    if not evaluating and not any_match("conv2_offset", weights.tensors):
        # Deformable convs start from zero offsets, with which they are the file's plain convs.
        targets = {name: tensor for name, tensor in targets.items() if "conv2_offset" not in name}
    wanted, offered = _by_part(targets), _by_part(_fitted(weights, targets))
    absent = [part for part in wanted if part not in offered]
    other_classes = _other_classes(
        weights, count_classes(targets), cfg.MODEL.get("CLASS_NAMES", [])
    )
    if evaluating:
        _require_whole_model(weights, absent, other_classes)

    chosen: Tensors = {}
    unfit: list[str] = []
    replaced: list[str] = []
    for part in (part for part in wanted if part in offered):
        problem = _misfit(wanted[part], offered[part])
        if part in _PREDICTORS and other_classes:
            replaced.append(part)
        elif problem and (evaluating or part in (RESNET, VGG, MLP, _FPN)):
            raise InputError(
                f"{weights.source} does not fit the model's {part}: {problem}. {_remedy(part)}"
            )
        elif problem or _PREDICTORS.get(part) in absent + unfit:
            unfit.append(part)
        else:
            chosen |= offered[part]
    require_same_weight_norms(weights, model, chosen)
    _require_same_groups(weights, model, chosen, evaluating=evaluating)
    _require_finite(weights, chosen)
    for name, tensor in chosen.items():
        targets[name].copy_(tensor)  # A state dict shares its memory with the model.

    lines = [
        f"Loaded {weights.source}"
        + (f"; newly initialised: {', '.join(absent)}." if absent else ".")
    ]
    if replaced:
        lines.append(f"Replaced the {' and '.join(replaced)}: the weights predict {other_classes}.")
    if unfit:
        lines.append(
            f"Newly initialised, because the weights have another architecture there: {', '.join(unfit)}."
        )
    if weights.folded_statistics and not evaluating and cfg.MODEL.RESNETS.NORM != "FrozenBN":
        lines.append(
            "These weights have no BN statistics and suit only MODEL.RESNETS.NORM FrozenBN."
        )
    return lines


def _is_of_this_model(weights: Weights, model: nn.Module, cfg: CfgNode) -> bool:
    """One of our checkpoints with the model's very keys and classes needs no names matched."""
    shapes = [
        {name: t.shape for name, t in own.items()} for own in (weights.exact, model.state_dict())
    ]
    return shapes[0] == shapes[1] and weights.class_names == cfg.MODEL.CLASS_NAMES


def _load_exactly(model: nn.Module, weights: Weights, cfg: CfgNode, evaluating: bool) -> list[str]:
    _require_same_norm(weights, weights.tensors, cfg)
    require_same_standardization(weights, cfg)
    require_same_weight_norms(weights, model, weights.tensors)
    _require_same_groups(weights, model, weights.tensors, evaluating=evaluating)
    _require_finite(weights, weights.exact)
    model.load_state_dict(weights.exact)
    return [f"Loaded {weights.source}."]


def _require_whole_model(weights: Weights, absent: list[str], other_classes: str) -> None:
    if weights.fine_tuning_only:
        raise InputError(
            f"{weights.source} cannot be evaluated as it is: {weights.fine_tuning_only}. Fine-tune it first."
        )
    if absent:
        raise InputError(
            f"{weights.source} has no {', '.join(absent)}, so the results would be those of random layers. "
            "Give the weights of a whole trained model of this kind."
        )
    if other_classes:
        raise InputError(
            f"{weights.source} predicts {other_classes}. Evaluate it on its own classes, or fine-tune it."
        )


def _by_part(tensors: Tensors) -> dict[str, Tensors]:
    """In the model's order, so that a head comes before its predictor."""
    parts: dict[str, Tensors] = defaultdict(dict)
    for name, tensor in tensors.items():
        parts[next(part for part, pattern in _PARTS.items() if re.match(pattern, name))][name] = (
            tensor
        )
    return dict(parts)


def _fitted(weights: Weights, targets: Tensors) -> Tensors:
    """The file's tensors, inflated for a video model, without the stages that the model ends before."""
    stages = {name.partition(".")[0] for name in targets}
    fitted = {}
    for name, tensor in weights.tensors.items():
        if is_resnet(name) and name.partition(".")[0] not in stages:
            continue
        for_video = tensor.dim() == 4 and name in targets and targets[name].dim() == 5
        fitted[name] = inflate(tensor, targets[name].shape[2]) if for_video else tensor
    return fitted


def _misfit(wanted: Tensors, offered: Tensors) -> str:
    for name, target in wanted.items():
        if name in offered and offered[name].shape != target.shape:
            return f"{name} is {tuple(offered[name].shape)} in the file and {tuple(target.shape)} in the model"
    if missing := [name for name in wanted if name not in offered]:
        return f"the file lacks {capped(missing, 2)}"
    if extra := [name for name in offered if name not in wanted]:
        return f"the model has no place for {capped(extra, 2)}"
    return ""


def _remedy(part: str) -> str:
    if part == VGG:
        return "Set MODEL.VGG's widths and INPUT.CROP_SIZE to those that it was trained with."
    if part == RESNET:
        return "Set MODEL.RESNETS.DEPTH and the widths to the file's, or use weights of this architecture."
    return "Use the config that the weights were trained with."


def _require_same_backbone(weights: Weights, targets: Tensors) -> None:
    found, wanted = backbone_kind(weights.tensors), backbone_kind(targets)
    if found != wanted:
        raise InputError(
            f"The backbone of {weights.source} is {found}, but the model's is {wanted or 'another'}. "
            "Use the config that the weights were trained with, or other weights."
        )


def _require_same_norm(weights: Weights, targets: Tensors, cfg: CfgNode) -> None:
    found, wanted = norm_kind(weights.tensors), norm_kind(targets)
    norm = backbone_norm(cfg)
    if found == wanted and all(
        (weights.norm == kind) == (norm == kind) for kind in ("WN", WIDE_GN)
    ):
        return
    resnet = backbone_kind(targets) == RESNET
    setting = "FrozenBN" if found == "BN" and resnet else weights.norm or '""'
    if found != "GN" or weights.norm == WIDE_GN:  # These would be refused next.
        grouping = (
            key
            for key in ("NUM_GROUPS", "CHANNELS_PER_GROUP")
            if cfg.MODEL.GN[key] != GN_DEFAULTS[key]
        )
        setting += "".join(
            f" MODEL.GN.{key} {GN_DEFAULTS[key]}" for key in grouping if not heads_use_gn(cfg)
        )
    change = f"{backbone_norm_key(cfg)} {setting}"
    remedy = f"Set {change}, or use other weights."
    if found == "BN" and norm in ("GN", WIDE_GN) and not cfg.MODEL.WEIGHT_STANDARDIZATION:
        is_classifier = (
            resnet
            and "linear.weight" in weights.tensors
            and weights.tensors["stem.conv1.weight"].dim() == 4
        )
        config = "" if weights.config or is_classifier else " --config ITS_CONFIG"
        command = f"gn-plugins convert {weights.source}{config} --calibrate DATA --out NEW_RUN"
        if config and all(map(is_resnet, weights.tensors)):
            command = f"gn-plugins convert {weights.source} --calibrate DATA --out FILE.pth"
            command += f" MODEL.GN.NUM_GROUPS {cfg.MODEL.GN.NUM_GROUPS}"
        remedy = f"Convert them with `{command}`, or set {change}."
    raise InputError(
        f"{weights.source} holds {weights.norm or 'unnormalized'} weights, but the model has "
        f"{norm or 'no norm'}. {remedy}"
    )


def _require_same_groups(
    weights: Weights, model: nn.Module, chosen: Tensors, *, evaluating: bool
) -> None:
    for name, layer in group_norms(model).items():
        if f"{name}.weight" not in chosen:
            continue
        trained = weights.group_norms.get(name, _USUAL_GROUP_NORM)
        if trained["groups"] != layer["groups"]:
            raise InputError(
                f"{weights.source} was trained with {weights.norm} in {trained['groups']} groups at {name}, "
                f"but the model has {layer['groups']}. Set its NORM and MODEL.GN.NUM_GROUPS or "
                "CHANNELS_PER_GROUP to match, or train from scratch with: "
                '--weights "" MODEL.BACKBONE.FREEZE_AT 0'
            )
        if evaluating and trained["eps"] != layer["eps"]:
            raise InputError(
                f"{weights.source} was trained with another eps than the model's {layer['eps']}. "
                f"Set MODEL.GN.EPS {trained['eps']}."
            )


def _require_finite(weights: Weights, chosen: Tensors) -> None:
    if broken := [name for name, tensor in chosen.items() if not tensor.isfinite().all()]:
        raise InputError(
            f"{weights.source} has NaN or infinite values in {capped(broken, 2)}. "
            "Use a checkpoint from before its training diverged."
        )


def _other_classes(weights: Weights, count: int | None, names: list[str]) -> str:
    """How the file's classes differ from the model's, if they do."""
    own = weights.num_classes
    if (own is None or count is None) and weights.class_names and names:
        own, count = len(weights.class_names), len(names)
    if own is None or count is None:
        return ""
    if own != count:
        return f"{own} classes, not {count}"
    for theirs, ours in zip(weights.class_names, names, strict=False):
        if theirs != ours:
            return f"other classes ({theirs!r} in the place of {ours!r})"
    return ""
