"""Detectron's Caffe2 pickles."""

import re

import torch

from ..contents import DETECTRON_MEAN, IMAGENET_STD, Weights, input_settings, is_resnext
from ..rename import Tensors, canonical_tensors, resnet_norms

_USUAL_RATIOS = 3
# Detectron centres its anchors on the cells, and its RoIAlign has no half-pixel shift.
_DETECTOR_SETTINGS = {
    "MODEL.ANCHOR_GENERATOR.OFFSET": 0.5,
    "MODEL.ROI_BOX_HEAD.POOLER_TYPE": "ROIAlign",
    "MODEL.ROI_MASK_HEAD.POOLER_TYPE": "ROIAlign",
}
# MSRA's files carry conv biases that neither Detectron nor detectron2 uses.
_UNUSED_BLOBS = r".*_momentum|(conv1|res\d_\d+_branch(1|2[abc]))_b"
# detectron2's converter leaves these prefixes to its matching by suffix.
_PREFIXES = {
    r"^(?=fpn_)": "backbone.",
    r"^(?=box_head\.|mask_head\.)": "roi_heads.",
    r"^(?=cls_score\.|bbox_pred\.)": "roi_heads.box_predictor.",
}


def read(source: str, blobs: Tensors, config: object) -> Weights:
    """Interprets a ResNet or a detector from Detectron.

    Args:
        source: The name that the user gave.
        blobs: The file's arrays, by Detectron's names.
        config: The YAML text that Detectron saves with a detector, or None.
    """
    tensors = _rename(blobs)
    norm = "GN" if "conv1_gn_s" in blobs else "BN"
    has_statistics = "stem.conv1.norm.running_var" in tensors
    folded = norm == "BN" and not has_statistics
    if folded:  # Detectron folds BN's statistics into gamma and beta.
        for layer in resnet_norms(tensors):
            gamma = tensors[f"{layer}.weight"]
            tensors[f"{layer}.running_mean"] = torch.zeros_like(gamma)
            tensors[f"{layer}.running_var"] = torch.ones_like(gamma)

    resnext = is_resnext(tensors)
    # Only MSRA's ResNets stride in the 1x1 conv. They are Detectron's only plain ResNets with BN.
    stride_in_1x1 = norm == "BN" and not resnext
    stated = re.search(r"\bSTRIDE_1X1: (true|false)", str(config))
    if stated:
        stride_in_1x1 = stated[1] == "true"
    # Detectron folded the deviation into the weights. detectron2's ResNeXt is the original.
    original = source.startswith("detectron2://") or (
        has_statistics and not source.startswith("catalog://")
    )
    std = IMAGENET_STD[::-1] if resnext and original else (1, 1, 1)
    settings = input_settings("BGR", DETECTRON_MEAN, std, stride_in_1x1=stride_in_1x1)
    if "rpn_cls_logits_w" in blobs:  # With FPN, each level has anchors of one size.
        _order_anchors_by_size(tensors, str(config))
    return Weights(source, tensors, norm, settings | _DETECTOR_SETTINGS, folded_statistics=folded)


def _rename(blobs: Tensors) -> Tensors:
    """Returns the blobs by canonical name, with the background class where detectron2 has it."""
    from detectron2.checkpoint.c2_model_loading import convert_c2_detectron_names

    used = {name: blob for name, blob in blobs.items() if not re.fullmatch(_UNUSED_BLOBS, name)}
    tensors, _ = convert_c2_detectron_names(used)
    return canonical_tensors(tensors, _PREFIXES)


def _order_anchors_by_size(tensors: Tensors, config: str) -> None:
    """Detectron lists the sizes of each aspect ratio, and detectron2 the ratios of each size."""
    ratios = _USUAL_RATIOS
    stated = re.search(r"^RPN:\n +ASPECT_RATIOS:(.*?)\n +[A-Z]", config, re.MULTILINE | re.DOTALL)
    if stated:
        ratios = len(re.findall(r"(?<![\w.])\d[\d.]*", stated[1])) or ratios
    sizes = len(tensors["proposal_generator.rpn_head.objectness_logits.weight"]) // ratios
    for name, tensor in tensors.items():
        if re.search(r"rpn_head\.(objectness_logits|anchor_deltas)\.", name):
            tensors[name] = tensor.unflatten(0, (ratios, sizes, -1)).transpose(0, 1).flatten(0, 2)
