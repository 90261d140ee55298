"""From the contents of a weights file to its tensors, and what they need of a config.

Only the files that detectron2 describes import it, so that ``i3d_resnet`` can do without.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import DamagedFile, InputError, capped
from .contents import Weights
from .decode import decode
from .fetch import downloads_folder
from .formats import (
    caffe2,
    detectron2,
    mmdetection,
    pytorchvideo,
    torchvision,
    torchvision_rcnn,
    transformers,
)
from .provenance import from_record, record_in
from .published import find_by_file
from .rename import Tensors, any_match, canonical_name, canonical_tensors

# The keys under which trainers keep the tensors.
_CONTAINERS = ("model", "state_dict", "model_state", "model_state_dict", "blobs")
# The formats that their tensors' names alone tell apart. Each has ``matches`` and ``read``.
_FORMATS = (torchvision_rcnn, transformers)


def read_tensor_file(path: Path) -> dict[str, Any]:
    """Returns a file's contents, checked for damage and read without running code from it."""
    try:
        if published := find_by_file(path):
            published.check(path)
        contents = decode(path)
    except DamagedFile:
        if not path.is_relative_to(downloads_folder()):
            raise
        path.unlink(missing_ok=True)
        raise DamagedFile(
            f"The download {path.name} was damaged or not the weights, so it was deleted. "
            "Check the address, and repeat the command to download it again."
        ) from None
    if not isinstance(contents, dict):
        raise InputError(
            f"{path} holds a {type(contents).__name__}, not named tensors. Give a state dict."
        )
    return contents


def weights_in(source: str, path: Path, checkpoint: dict[str, Any]) -> Weights:
    """Recognises the format of a file, ours or another project's, and translates it.

    Args:
        source: The name that the user gave, for messages.
        path: The file, beside which a config may lie.
        checkpoint: From ``read_tensor_file``.
    """
    stored = _stored_tensors(checkpoint)
    if record := checkpoint.get("gn_plugins") or record_in(checkpoint.get("model")):
        weights = from_record(source, canonical_tensors(stored), record)
        weights.exact = stored
    else:
        weights = _translate(source, path, checkpoint, stored)
        if published := find_by_file(path):
            published.describe(weights)
    weights.path = path
    return weights


def _translate(source: str, path: Path, checkpoint: dict[str, Any], stored: Tensors) -> Weights:
    for file_format in _FORMATS:
        if file_format.matches(stored):
            return file_format.read(source, stored, path)
    if "conv1_w" in stored:
        return caffe2.read(source, stored, checkpoint.get("cfg"))

    tensors = canonical_tensors(stored)
    stem = next((name for name in stored if canonical_name(name) == "stem.conv1.weight"), None)
    if stem is None and "model" in checkpoint and any_match(r"^backbone\.", stored):
        # A user's own backbone.
        return detectron2.read(source, tensors, path.parent, zoo=False)
    if stem is None:
        raise InputError(
            f"{source} has no plain ResNet's first conv (stem.conv1.weight or conv1.weight); it "
            f"holds {capped([*stored] or ['no tensors'], 3)}. Use a ResNet, ResNeXt, R-CNN or I3D "
            "from gn-plugins, Detectron, detectron2, torchvision, timm, transformers, mmdetection "
            "or pytorchvideo."
        )
    if stem.endswith("blocks.0.conv.weight"):
        return pytorchvideo.read(
            source, stored, from_hub="model_state" in checkpoint, ours="backbone." in stem
        )
    if stem.endswith("stem.conv1.weight") and checkpoint.get("__author__") != "torchvision":
        from_zoo = checkpoint.get("__author__") == "Detectron2 Model Zoo"
        zoo = from_zoo and not _has_trained_bn(checkpoint)
        return detectron2.read(source, tensors, path.parent, zoo)
    if _is_mmdetection(checkpoint, stored):
        return mmdetection.read(source, tensors, checkpoint.get("meta"))
    return torchvision.read(source, tensors, path.parent, checkpoint)


def _state_dict(checkpoint: dict[str, Any]) -> dict[str, Any]:
    states = (checkpoint[key] for key in _CONTAINERS if isinstance(checkpoint.get(key), dict))
    return next(states, checkpoint)


def _has_trained_bn(checkpoint: dict[str, Any]) -> bool:
    """Whether BN counted its batches. A pickle's counts are not among ``_stored_tensors``."""
    return any_match("num_batches_tracked", map(str, _state_dict(checkpoint)))


def _stored_tensors(checkpoint: dict[str, Any]) -> dict[str, Tensor]:
    tensors = {}
    for name, value in _state_dict(checkpoint).items():
        if isinstance(value, np.ndarray) and value.dtype.kind == "f":
            value = torch.from_numpy(value.astype(np.float32))
        if isinstance(value, Tensor):
            tensors[str(name)] = value.detach()
    return tensors


def _is_mmdetection(checkpoint: dict[str, Any], stored: dict[str, Tensor]) -> bool:
    """Its ResNets have torchvision's names, but many were trained on Caffe's input."""
    converted_from_caffe = not _has_trained_bn(checkpoint) and (
        list(checkpoint) == ["state_dict"] or "conv1.bias" in stored
    )
    return (
        "meta" in checkpoint or converted_from_caffe or any_match(r"\bbackbone\.|\bgn1\.", stored)
    )
