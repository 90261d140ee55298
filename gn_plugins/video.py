"""The I3D and its test protocol in a user's own video code. Neither needs detectron2."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .data.video.clips import read_clips, spatial_crops
from .errors import InputError, require_one_of
from .layers import FrozenBatchNorm, video_norm
from .layers.i3d import create_i3d, inflated
from .weights.contents import FORMAT, MEAN, STD, STRIDE_IN_1X1, Weights, norm_kind
from .weights.fetch import fetch
from .weights.provenance import PROTOCOL_KEYS, SLOW, STEM_TIME_STRIDE
from .weights.read import read_tensor_file, weights_in
from .weights.rename import Tensors, canonical_layer, canonical_tensors, compare_tensors, is_resnet

_NORMS: dict[str, Any] = {"GN": video_norm(), "BN": nn.BatchNorm3d, "FrozenBN": FrozenBatchNorm}
# pytorchvideo's 0.45 and 0.225, on a scale of 0 to 255.
_USUAL_MEAN = [114.75] * 3
_USUAL_STD = [57.375] * 3
_PROTOCOL = PROTOCOL_KEYS | {"short_side": "INPUT.MIN_SIZE_TEST"}
_PAPER: dict[str, Any] = {
    FORMAT: "RGB",
    MEAN: _USUAL_MEAN,
    STD: _USUAL_STD,
    STRIDE_IN_1X1: False,
    STEM_TIME_STRIDE: 2,
    SLOW: False,
}


def i3d_resnet(
    depth: int = 50,
    num_classes: int | None = None,
    norm: str = "GN",
    weights: str | Path | None = None,
    *,
    motion_gain: float = 0,
) -> nn.Module:
    """Builds the paper's I3D, which maps normalized RGB clips (N, 3, T, H, W) to logits.

    The module has pytorchvideo's keys. Its ``pixel_mean`` and ``pixel_std`` say how to normalize
    pixels from 0 to 255. A loaded classifier also has its ``class_names`` and its ``protocol``.

    Args:
        depth: 50, 101 or 152.
        num_classes: By default that of a trained video model in ``weights``, or else 400. With
            another number, the classifier is new.
        norm: "GN", "BN" or "FrozenBN".
        weights: A run folder, a checkpoint or an ImageNet ResNet to inflate, by any name that
            ``--weights`` takes. They decide the width and the groups.
        motion_gain: How an ImageNet ResNet is inflated, as ``MODEL.I3D.MOTION_GAIN`` says it.
    """
    require_one_of("norm", norm, _NORMS)
    trained = Weights("", {}, "")
    config = {}
    if weights is not None:
        path = fetch(str(weights))
        contents = read_tensor_file(path)
        trained = weights_in(str(weights), path, contents)
        _require_usable(trained, norm)
        config = contents.get("config") or contents.get("trainer", {}).get("settings", {})
    tensors = trained.tensors
    settings = _PAPER | trained.settings
    stem = tensors.get("stem.conv1.weight", torch.empty(64))
    known_classes = trained.num_classes if stem.dim() == 5 else None
    num_classes = num_classes or known_classes or 400
    model = create_i3d(
        depth,
        _NORMS[norm],
        width=len(stem),
        time_stride=settings[STEM_TIME_STRIDE],
        slow=settings[SLOW],
        stride_in_1x1=settings[STRIDE_IN_1X1],
        bias="stem.conv1.bias" in tensors,
        model_num_class=num_classes,
        head_pool=nn.AdaptiveAvgPool3d,
    )
    keeps_classifier = num_classes == known_classes
    if tensors:
        _load(model, trained, keeps_classifier, motion_gain)
    order = [2, 1, 0] if settings[FORMAT] == "BGR" else [0, 1, 2]
    model.blocks[0].conv.weight.data = model.blocks[0].conv.weight.data[:, order]
    model.pixel_mean = [settings[MEAN][channel] for channel in order]
    model.pixel_std = [settings[STD][channel] for channel in order]
    model.class_names = trained.class_names if keeps_classifier else []
    known = (trained.config or {}) | config if keeps_classifier else {}
    model.protocol = {name: known[key] for name, key in _PROTOCOL.items() if key in known}
    return model


def _require_usable(weights: Weights, norm: str) -> None:
    source = weights.source
    if weights.standardized or (weights.standardized is None and weights.may_be_standardized):
        raise InputError(f"{source} may need weight standardization, which the I3D lacks.")
    if weights.needs_explicit_settings or weights.unstated or MEAN not in weights.settings:
        raise InputError(
            f"{source} does not record the input or the strides that it was trained with. If you "
            "have saved it from this function's model, use that model's load_state_dict."
        )
    found = norm_kind(weights.tensors)
    if found not in _NORMS or weights.weight_norms:
        raise InputError(f"{source} is no ResNet with GN or BN. Use other weights.")
    if not norm.endswith(found):
        raise InputError(
            f'{source} holds {found} weights, so give norm="{found}". A BN model becomes a GN one '
            "with gn_plugins.convert_to_group_norm."
        )


def _load(model: nn.Module, weights: Weights, with_classifier: bool, motion_gain: float) -> None:
    def taken(tensors: Tensors) -> Tensors:
        return {name: own for name, own in tensors.items() if with_classifier or is_resnet(name)}

    targets = taken(canonical_tensors(model.state_dict()))
    offered = inflated(taken(weights.tensors), targets, motion_gain)
    if mismatch := compare_tensors(targets, offered):
        raise InputError(f"{weights.source} does not fit an I3D of this depth: {mismatch}.")
    for name, tensor in offered.items():
        targets[name].copy_(tensor)  # A state dict shares its memory with the model.
    for name, layer in model.named_modules():
        if trained := weights.group_norms.get(canonical_layer(name)):
            vars(layer).update(num_groups=trained["groups"], eps=trained["eps"])


def classify_video(model: nn.Module, path: str | Path, **protocol: float) -> Tensor:
    """Returns a video's probabilities (classes,), as the mean over clips from all of it.

    Args:
        model: Any module in eval mode from RGB clips (N, 3, T, H, W) to logits or probabilities.
            Pixels are normalized by its ``pixel_mean`` and ``pixel_std``, on a scale of 0 to 255,
            or else by pytorchvideo's 0.45 and 0.225.
        path: A video file, or a folder of numbered frames.
        **protocol: What differs from the model's own ``protocol``, or else from the paper's. That
            has ``clips=10`` of ``frames=32`` at ``stride=2``, with ``short_side=256``. ``crops=1``
            takes whole frames, and 3 takes three squares. The stride counts the video's own
            frames, unless ``fps`` gives a rate.
    """
    return _classify(model, path, **getattr(model, "protocol", {}) | protocol)


@torch.no_grad()
def _classify(
    model: nn.Module,
    path: str | Path,
    frames: int = 32,
    stride: int = 2,
    fps: float | None = None,
    clips: int = 10,
    crops: int = 1,
    short_side: int = 256,
) -> Tensor:
    if model.training:
        raise InputError("Call model.eval() first, or dropout and BN would change the result.")
    require_one_of("crops", crops, (1, 3))
    device = next(model.parameters()).device
    as_tensor = partial(torch.as_tensor, device=device)
    mean = as_tensor(getattr(model, "pixel_mean", _USUAL_MEAN)).view(3, 1, 1, 1)
    std = as_tensor(getattr(model, "pixel_std", _USUAL_STD)).view(3, 1, 1, 1)
    pixels = read_clips(path, frames, stride, clips, short_side=short_side, fps=fps or None)
    views = spatial_crops(pixels, crops).split(1)
    scores = torch.cat([model((view.to(device) - mean) / std) for view in views]).float()
    # The heads of X3D and R(2+1)D have a softmax of their own.
    are_probabilities = scores.min() >= 0 and (scores.sum(dim=1) - 1).abs().max() < 0.01
    return (scores if are_probabilities else scores.softmax(dim=1)).mean(dim=0).cpu()
