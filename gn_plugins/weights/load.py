"""Fills a model with weights, or says why they do not fit."""

import re

from detectron2.config import CfgNode
from torch import nn

from ..config import changed, get_value
from ..errors import InputError, capped
from ..layers.i3d import inflated
from ..modeling.norm_settings import backbone_norm, backbone_norm_key, unused_norm_values
from ..modeling.norm_table import WIDE_GN
from .classes import carry_keypoints, carry_over, match_classes
from .contents import MLP, RESNET, VGG, Weights, backbone_kind, count_classes, norm_kind
from .filters import require_same_standardization, require_same_weight_norms
from .provenance import group_norms
from .rename import Tensors, any_match, canonical_tensors, compare_tensors, is_resnet
from .settings import is_2d_resnet

_FPN = "FPN"
_KEYPOINT_HEAD = "keypoint head"
_KEYPOINT_PREDICTOR = "keypoint predictor"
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
    _KEYPOINT_PREDICTOR: r"roi_heads\.keypoint_head\.score_lowres\.",
    _KEYPOINT_HEAD: r"roi_heads\.keypoint_head\.",
    "dense predictor": r"head\.cls_score\.",
    "dense head": r"head\.",
    "semantic predictor": r"sem_seg_head\.predictor\.",
    "semantic head": r"sem_seg_head\.",
    "other layers": "",
}
# Each predictor of classes, and the part whose output it reads.
_PREDICTORS = {
    "classifier": RESNET,
    "box predictor": "box head",
    "mask predictor": "mask head",
    "dense predictor": "dense head",
    "semantic predictor": "semantic head",
}
_INPUTS = _PREDICTORS | {_KEYPOINT_PREDICTOR: _KEYPOINT_HEAD}
# What to do about a part that does not fit.
_REMEDIES = {
    VGG: "Set MODEL.VGG's widths and INPUT.CROP_SIZE to those that it was trained with.",
    RESNET: (
        "Set MODEL.RESNETS.DEPTH and the widths to the file's, or use weights of this architecture."
    ),
}
_USUAL_GROUP_NORM = {"groups": 32, "eps": 1e-5}


def load_weights(
    model: nn.Module, weights: Weights, cfg: CfgNode, *, evaluating: bool
) -> list[str]:
    """Copies weights into a model. Each part, such as the box head, is loaded whole or not at all.

    Args:
        model: Built from ``cfg``. It is changed in place, unless the weights are refused.
        weights: From ``read_weights``. An image model's kernels are inflated for a video model.
        cfg: The model's config, which already has the settings that the weights need.
        evaluating: Whether the model is run as it is, so that every part must be loaded. For
            training, a head that is absent or does not fit keeps its initial values.

    Returns:
        Sentences that tell the user what was loaded and what was not.

    Raises:
        InputError: If the weights do not fit the model.
    """
    state = model.state_dict()
    names = cfg.MODEL.CLASS_NAMES
    trained_points = weights.settings.get("MODEL.KEYPOINT_NAMES", [])
    points = cfg.MODEL.KEYPOINT_NAMES
    other_points = trained_points and points and trained_points != points
    # One of our checkpoints with the model's very keys and outputs needs no names matched.
    has_same_outputs = weights.class_names == names and not other_points
    if has_same_outputs and not compare_tensors(state, weights.exact):
        _require_same_norm(weights, weights.tensors, cfg)
        _require_same_layers(weights, model, weights.tensors, evaluating)
        _require_finite(weights, weights.exact)
        model.load_state_dict(weights.exact)
        return [f"Loaded {weights.source}."]

    targets = canonical_tensors(state)
    _require_same_backbone(weights, targets)
    _require_same_norm(weights, targets, cfg)
    if not evaluating and not any_match("conv2_offset", weights.tensors):
        # Deformable convs start from zero offsets, with which they are the file's plain convs.
        targets = {name: tensor for name, tensor in targets.items() if "conv2_offset" not in name}
    wanted = _group_by_part(targets)
    offered = _group_by_part(_adapt(weights, targets, cfg))
    absent = [part for part in wanted if part not in offered]
    other_classes = _compare_classes(weights, targets, names)
    if evaluating:
        _require_whole_model(weights, absent, other_classes)
    carried = _carry_over(weights, offered, wanted, names) if other_classes else {}
    offered |= carried
    if other_points and _KEYPOINT_PREDICTOR in wanted.keys() & offered.keys():
        offered[_KEYPOINT_PREDICTOR] = carry_keypoints(
            offered[_KEYPOINT_PREDICTOR],
            wanted[_KEYPOINT_PREDICTOR],
            match_classes(trained_points, points),
        )

    chosen = {}
    fitting = set()
    unfit: list[str] = []
    replaced = []
    for part in wanted:
        if part in absent:
            continue
        mismatch = compare_tensors(wanted[part], offered[part])
        if part in _PREDICTORS and other_classes and part not in carried:
            replaced.append(part)
        elif mismatch and (evaluating or part in (RESNET, VGG, MLP, _FPN)):
            remedy = _REMEDIES.get(part, "Use the config that the weights were trained with.")
            raise InputError(
                f"{weights.source} does not fit the model's {part}: {mismatch}. {remedy}"
            )
        elif mismatch or _INPUTS.get(part) in absent + unfit:
            unfit.append(part)
        else:
            fitting.add(part)
            chosen.update(offered[part])
    _require_same_layers(weights, model, chosen, evaluating)
    _require_finite(weights, chosen)
    for name, tensor in chosen.items():
        targets[name].copy_(tensor)  # A state dict shares its memory with the model.

    loaded = f"Loaded {weights.source}"
    if absent:
        loaded += f"; newly initialised: {', '.join(absent)}"
    lines = [f"{loaded}."]
    if carried.keys() & fitting:
        lines.append(_known_by_name("classes", weights.class_names, names))
    if other_points and _KEYPOINT_PREDICTOR in fitting:
        lines.append(_known_by_name("keypoints", trained_points, points))
    if replaced:
        lines.append(f"Replaced the {' and '.join(replaced)}: the weights predict {other_classes}.")
    if unfit:
        lines.append(
            "Newly initialised, because the weights have another architecture there: "
            f"{', '.join(unfit)}."
        )
    if weights.folded_statistics and not evaluating and cfg.MODEL.RESNETS.NORM != "FrozenBN":
        lines.append(
            "These weights have no BN statistics and suit only MODEL.RESNETS.NORM FrozenBN."
        )
    return lines


def _group_by_part(tensors: Tensors) -> dict[str, Tensors]:
    """Keeps the order of ``tensors``, so that a model's head comes before its predictor."""
    parts: dict[str, Tensors] = {}
    for name, tensor in tensors.items():
        part = next(part for part, pattern in _PARTS.items() if re.match(pattern, name))
        parts.setdefault(part, {})[name] = tensor
    return parts


def _adapt(weights: Weights, targets: Tensors, cfg: CfgNode) -> Tensors:
    """Returns the file's tensors, inflated for a video model, without the stages that it lacks."""
    stages = {name.partition(".")[0] for name in targets}
    kept = {
        name: tensor
        for name, tensor in weights.tensors.items()
        if not is_resnet(name) or name.partition(".")[0] in stages
    }
    return inflated(kept, targets, cfg.MODEL.I3D.MOTION_GAIN)


def _carry_over(
    weights: Weights, offered: dict[str, Tensors], wanted: dict[str, Tensors], names: list[str]
) -> dict[str, Tensors]:
    """Returns those of the file's predictors that can be rearranged for the model's classes."""
    if not weights.class_names or not names:
        return {}
    matches = match_classes(weights.class_names, names)
    is_rcnn = "box predictor" in offered
    if is_rcnn and "semantic head" in offered:
        return {}  # A panoptic model's predictors each have only a part of its classes.
    if not is_rcnn and all(index is None for index in matches):
        return {}
    carried = {}
    for part in offered.keys() & wanted.keys() & _PREDICTORS.keys():
        tensors = carry_over(offered[part], wanted[part], matches, len(weights.class_names))
        if tensors is not None:
            carried[part] = tensors
    return carried


def _known_by_name(kind: str, trained: list[str], names: list[str]) -> str:
    matches = match_classes(trained, names)
    new = [name for name, index in zip(names, matches, strict=True) if index is None]
    return (
        f"The weights know {len(names) - len(new)} of the {len(names)} {kind} by name. "
        f"New {kind}: {capped(new) or 'none'}."
    )


def _compare_classes(weights: Weights, targets: Tensors, names: list[str]) -> str:
    """Returns how the file's classes differ from the model's, or "" if they are not known to."""
    found = weights.num_classes
    wanted = count_classes(targets)
    if found is None or wanted is None:
        if not (weights.class_names and names):
            return ""
        found = len(weights.class_names)
        wanted = len(names)
    if found != wanted:
        return f"{found} classes, not {wanted}"
    for theirs, ours in zip(weights.class_names, names, strict=False):
        if theirs != ours:
            return f"other classes ({theirs!r} in the place of {ours!r})"
    return ""


def _require_whole_model(weights: Weights, absent: list[str], other_classes: str) -> None:
    if weights.fine_tuning_only:
        raise InputError(
            f"{weights.source} cannot be evaluated as it is: {weights.fine_tuning_only}. "
            "Fine-tune it first."
        )
    if absent:
        raise InputError(
            f"{weights.source} has no {', '.join(absent)}, so the results would be those of random "
            "layers. Give the weights of a whole trained model of this kind."
        )
    if other_classes:
        raise InputError(
            f"{weights.source} predicts {other_classes}. "
            "Evaluate it on its own classes, or fine-tune it."
        )


def _require_same_backbone(weights: Weights, targets: Tensors) -> None:
    found = backbone_kind(weights.tensors)
    wanted = backbone_kind(targets)
    if found != wanted:
        raise InputError(
            f"The backbone of {weights.source} is {found}, but the model's is "
            f"{wanted or 'another'}. Use the config that the weights were trained with, or other "
            "weights."
        )


def _require_same_norm(weights: Weights, targets: Tensors, cfg: CfgNode) -> None:
    """Checks the backbone's norm, and its weight standardization."""
    norm = backbone_norm(cfg)
    # These two have the tensors of GN, but compute something else.
    lookalike = any((weights.norm == kind) != (norm == kind) for kind in ("WN", WIDE_GN))
    if norm_kind(weights.tensors) != norm_kind(targets) or lookalike:
        raise InputError(
            f"{weights.source} holds {weights.norm or 'unnormalized'} weights, but the model has "
            f"{norm or 'no norm'}. {_norm_remedy(weights, cfg)}"
        )
    require_same_standardization(weights, cfg)


def _norm_remedy(weights: Weights, cfg: CfgNode) -> str:
    tensors = weights.tensors
    found = norm_kind(tensors)
    norm = weights.norm or '""'
    if found == "BN" and backbone_kind(tensors) == RESNET:
        norm = "FrozenBN"
    change = f"{backbone_norm_key(cfg)} {norm}"
    for key, default in unused_norm_values(changed(cfg, {backbone_norm_key(cfg): norm})).items():
        if get_value(cfg, key) != default:
            change += f" {key} {default}"
    wants_gn = backbone_norm(cfg) in ("GN", WIDE_GN)
    if found != "BN" or not wants_gn or cfg.MODEL.WEIGHT_STANDARDIZATION:
        return f"Set {change}, or use other weights."

    if weights.config or (is_2d_resnet(weights) and "linear.weight" in tensors):
        options = "--calibrate DATA --out NEW_RUN"
    elif all(map(is_resnet, tensors)):
        options = f"--calibrate DATA --out FILE.pth MODEL.GN.NUM_GROUPS {cfg.MODEL.GN.NUM_GROUPS}"
    else:
        options = "--config ITS_CONFIG --calibrate DATA --out NEW_RUN"
    return f"Convert them with `gn-plugins convert {weights.source} {options}`, or set {change}."


def _require_same_layers(
    weights: Weights, model: nn.Module, chosen: Tensors, evaluating: bool
) -> None:
    """Checks what the shapes of ``chosen`` do not show: WN, and each GN's groups and eps."""
    require_same_weight_norms(weights, model, chosen)
    for name, layer in group_norms(model).items():
        if f"{name}.weight" not in chosen:
            continue
        trained = weights.group_norms.get(name, _USUAL_GROUP_NORM)
        if trained["groups"] != layer["groups"]:
            raise InputError(
                f"{weights.source} was trained with {weights.norm} in {trained['groups']} groups "
                f"at {name}, but the model has {layer['groups']}. Set its NORM and "
                "MODEL.GN.NUM_GROUPS or CHANNELS_PER_GROUP to match, or train from scratch with: "
                '--weights "" MODEL.BACKBONE.FREEZE_AT 0'
            )
        if evaluating and trained["eps"] != layer["eps"]:
            raise InputError(
                f"{weights.source} was trained with another eps than the model's {layer['eps']}. "
                f"Set MODEL.GN.EPS {trained['eps']}."
            )


def _require_finite(weights: Weights, chosen: Tensors) -> None:
    broken = [name for name, tensor in chosen.items() if not tensor.isfinite().all()]
    if broken:
        raise InputError(
            f"{weights.source} has NaN or infinite values in {capped(broken, 2)}. "
            "Use a checkpoint from before its training diverged."
        )
