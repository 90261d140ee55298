"""torchvision's Mask R-CNN and Faster R-CNN on a ResNet-50 FPN, in both of their versions."""

from pathlib import Path

from ..contents import Weights
from ..published import find_by_file, set_config
from ..rename import Tensors, canonical_tensors, resnet_norms

_FROZEN_BN_EPS = 1e-5
# A block is a conv and perhaps its norm. Files from before torchvision 0.13 have the conv alone.
_RULES = {
    r"^backbone\.body\.": "",
    r"(_blocks\.\d|_head\.\d|conv\.\d)\.0\.": r"\1.",
    r"(_blocks\.\d|_head\.\d)\.1\.": r"\1.norm.",
    r"\.box_head\.(fc6|5)\.": ".box_head.fc1.",
    r"\.box_head\.fc7\.": ".box_head.fc2.",
    r"\.mask_predictor\.conv5_mask\.": ".mask_head.deconv.",
    r"\.mask_predictor\.mask_fcn_logits\.": ".mask_head.predictor.",
    r"^rpn\.head\.": "proposal_generator.rpn_head.",
    r"\.rpn_head\.cls_logits\.": ".rpn_head.objectness_logits.",
    r"\.rpn_head\.bbox_pred\.": ".rpn_head.anchor_deltas.",
}
for _index in range(4):
    _RULES[rf"\.fpn\.inner_blocks\.{_index}\."] = f".fpn_lateral{_index + 2}."
    _RULES[rf"\.fpn\.layer_blocks\.{_index}\."] = f".fpn_output{_index + 2}."
    _RULES[rf"\.box_head\.{_index}\."] = f".box_head.conv{_index + 1}."
    _RULES[rf"\.mask_head\.{_index}\."] = f".mask_head.mask_fcn{_index + 1}."


def matches(stored: Tensors) -> bool:
    return "backbone.body.conv1.weight" in stored and "rpn.head.cls_logits.weight" in stored


def read(source: str, stored: Tensors, path: Path) -> Weights:
    """Interprets the state dict of a detector that has the default anchors and input.

    Args:
        source: The name that the user gave.
        stored: By torchvision's names.
        path: The file.
    """
    config = "published/torchvision_mask_rcnn.yaml"
    rpn_conv = {r"\.rpn_head\.conv\.0\.": ".rpn_head.conv."}
    if "rpn.head.conv.1.0.weight" in stored:
        config = "published/torchvision_mask_rcnn_v2.yaml"
        rpn_conv = {r"\.rpn_head\.conv\.(\d)\.": r".rpn_head.conv.conv\1."}
    tensors = canonical_tensors(stored, _RULES, rpn_conv)

    # detectron2 scores the background last, and predicts no box or mask for it.
    for name, tensor in tensors.items():
        if ".cls_score." in name:
            tensors[name] = tensor.roll(-1, dims=0)
        elif ".bbox_pred." in name:
            tensors[name] = tensor[4:]
        elif ".mask_head.predictor." in name:
            tensors[name] = tensor[1:]

    published = find_by_file(path)
    if published and published.name == "maskrcnn_resnet50_fpn":  # torchvision runs it with eps 0.
        for layer in resnet_norms(tensors):
            variance = tensors[f"{layer}.running_var"]
            tensors[f"{layer}.weight"] *= (1 + _FROZEN_BN_EPS / variance).sqrt()

    weights = Weights(source, tensors, "BN")
    set_config(weights, config, {"MODEL.MASK_ON": "roi_heads.mask_head.deconv.weight" in tensors})
    return weights
