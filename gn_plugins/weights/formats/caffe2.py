"""Detectron's Caffe2 pickles."""

import re

import torch
from torch import Tensor

from ..contents import DETECTRON_MEAN, IMAGENET_STD, Weights, input_settings
from ..rename import from_caffe2, is_resnet


def read(source: str, blobs: dict[str, Tensor], config: object) -> Weights:
    """``config`` is the YAML text that Detectron saves with a detector, if there is any."""
    tensors = from_caffe2(blobs)
    norm = "GN" if "conv1_gn_s" in blobs else "BN"
    has_statistics = "stem.conv1.norm.running_var" in tensors
    folded = norm == "BN" and not has_statistics
    if folded:
        _add_neutral_statistics(tensors)

    conv = tensors.get("res2.0.conv2.weight")
    resnext = conv is not None and conv.shape[0] != conv.shape[1]
    # Only MSRA's ResNets stride in the 1x1 conv, and they are Detectron's only plain ResNets with BN.
    stated = re.search(r"\bSTRIDE_1X1: (true|false)", str(config))
    stride_in_1x1 = stated[1] == "true" if stated else norm == "BN" and not resnext
    # Detectron folded the deviation into the weights; detectron2's copy of the ResNeXt is the original.
    original = source.startswith("detectron2://") or (has_statistics and not source.startswith("catalog://"))
    std = IMAGENET_STD[::-1] if resnext and original else (1, 1, 1)
    settings = input_settings("BGR", DETECTRON_MEAN, std, stride_in_1x1=stride_in_1x1)
    return Weights(source, tensors, norm, settings, folded_statistics=folded)


def _add_neutral_statistics(tensors: dict[str, Tensor]) -> None:
    """Detectron folds BN's statistics into gamma and beta."""
    for name, gamma in list(tensors.items()):
        if is_resnet(name) and name.endswith(".norm.weight"):
            layer = name.removesuffix(".weight")
            tensors[f"{layer}.running_mean"] = torch.zeros_like(gamma)
            tensors[f"{layer}.running_var"] = torch.ones_like(gamma)
