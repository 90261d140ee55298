"""Detectron's Caffe2 pickles."""

import re

import torch
from torch import Tensor

from ..contents import DETECTRON_MEAN, IMAGENET_STD, Weights, input_settings, is_resnext
from ..rename import from_caffe2, is_resnet

_USUAL_RATIOS = 3
# Detectron centres its anchors on the cells, and its RoIAlign has no half-pixel shift.
_DETECTOR_SETTINGS = {
    "MODEL.ANCHOR_GENERATOR.OFFSET": 0.5,
    "MODEL.ROI_BOX_HEAD.POOLER_TYPE": "ROIAlign",
    "MODEL.ROI_MASK_HEAD.POOLER_TYPE": "ROIAlign",
}


def read(source: str, blobs: dict[str, Tensor], config: object) -> Weights:
    """``config`` is the YAML text that Detectron saves with a detector, if there is any."""
    tensors = from_caffe2(blobs)
    norm = "GN" if "conv1_gn_s" in blobs else "BN"
    has_statistics = "stem.conv1.norm.running_var" in tensors
    folded = norm == "BN" and not has_statistics
    if folded:
        _add_neutral_statistics(tensors)

    resnext = is_resnext(tensors)
    # Only MSRA's ResNets stride in the 1x1 conv, and they are Detectron's only plain ResNets with BN.
    stated = re.search(r"\bSTRIDE_1X1: (true|false)", str(config))
    stride_in_1x1 = stated[1] == "true" if stated else norm == "BN" and not resnext
    # Detectron folded the deviation into the weights; detectron2's copy of the ResNeXt is the original.
    original = source.startswith("detectron2://") or (
        has_statistics and not source.startswith("catalog://")
    )
    std = IMAGENET_STD[::-1] if resnext and original else (1, 1, 1)
    settings = input_settings("BGR", DETECTRON_MEAN, std, stride_in_1x1=stride_in_1x1)
    if "rpn_cls_logits_w" in blobs:  # With FPN, each level has anchors of one size.
        _order_anchors_by_size(tensors, str(config))
    return Weights(source, tensors, norm, settings | _DETECTOR_SETTINGS, folded_statistics=folded)


def _order_anchors_by_size(tensors: dict[str, Tensor], config: str) -> None:
    """Detectron lists all the sizes of each aspect ratio, and detectron2 all the ratios of each size."""
    stated = re.search(r"^RPN:\n +ASPECT_RATIOS:(.*?)\n +[A-Z]", config, re.MULTILINE | re.DOTALL)
    ratios = len(re.findall(r"(?<![\w.])\d[\d.]*", stated[1])) if stated else 0
    anchors = len(tensors["proposal_generator.rpn_head.objectness_logits.weight"])
    ratios = ratios or _USUAL_RATIOS
    for name, tensor in tensors.items():
        if re.search(r"rpn_head\.(objectness_logits|anchor_deltas)\.", name):
            tensors[name] = (
                tensor.unflatten(0, (ratios, anchors // ratios, -1)).transpose(0, 1).flatten(0, 2)
            )


def _add_neutral_statistics(tensors: dict[str, Tensor]) -> None:
    """Detectron folds BN's statistics into gamma and beta."""
    for name, gamma in list(tensors.items()):
        if is_resnet(name) and name.endswith(".norm.weight"):
            layer = name.removesuffix(".weight")
            tensors[f"{layer}.running_mean"] = torch.zeros_like(gamma)
            tensors[f"{layer}.running_var"] = torch.ones_like(gamma)
