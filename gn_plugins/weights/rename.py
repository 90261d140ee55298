"""Gives the tensors of files and of models one set of names.

The canonical names are those of detectron2's bare ResNet (``stem.conv1``, ``res2.0.conv1.norm``,
``linear``) wherever the ResNet sits in a model, 2D or 3D. Every other part keeps detectron2's name.
"""

import re
from collections.abc import Iterable, Mapping

from torch import Tensor

from ..errors import capped

# Tensors by their names, as in a state dict.
Tensors = dict[str, Tensor]
# Each pattern and its replacement, applied in this order.
Rules = dict[str, str]

_RULES = {
    # Wrappers, and the places where a model holds its ResNet.
    r"^(module\.|_orig_mod\.|model\.)+": "",
    r"^backbone\.(bottom_up\.)?(?=stem\.|res\d\.|blocks\.|layer\d\.|(conv|bn|gn)1\.)": "",
    r"^roi_heads\.res5\.": "res5.",
    r"^(fc|stem\.fc|head\.fc|fc1000)\.": "linear.",
    # torchvision
    r"^(?=(conv|bn|gn)1\.)": "stem.",
    r"^layer1\.": "res2.",
    r"^layer2\.": "res3.",
    r"^layer3\.": "res4.",
    r"^layer4\.": "res5.",
    r"^(stem|res\d\.\d+)\.[bg]n(\d)\.": r"\1.conv\2.norm.",
    r"\.downsample\.0\.": ".shortcut.",
    r"\.downsample\.1\.": ".shortcut.norm.",
    # pytorchvideo. Block 2 of an I3D is its pool over time.
    r"^blocks\.0\.conv\.": "stem.conv1.",
    r"^blocks\.0\.norm\.": "stem.conv1.norm.",
    r"^blocks\.1\.res_blocks\.": "res2.",
    r"^blocks\.([345])\.res_blocks\.": r"res\1.",
    r"^blocks\.6\.proj\.": "linear.",
    r"\.branch1_conv\.": ".shortcut.",
    r"\.branch1_norm\.": ".shortcut.norm.",
    r"\.branch2\.conv_a\.": ".conv1.",
    r"\.branch2\.conv_b\.": ".conv2.",
    r"\.branch2\.conv_c\.": ".conv3.",
    r"\.branch2\.norm_a\.": ".conv1.norm.",
    r"\.branch2\.norm_b\.": ".conv2.norm.",
    r"\.branch2\.norm_c\.": ".conv3.norm.",
}
_BOOKKEEPING = r"num_batches_tracked$|^pixel_(mean|std)$|\.cell_anchors\."


def canonical_name(name: str, *own_rules: Rules) -> str:
    """Returns the canonical name of a tensor. A format's ``own_rules`` are applied first."""
    for rules in (*own_rules, _RULES):
        for pattern, replacement in rules.items():
            name = re.sub(pattern, replacement, name)
    return name


def canonical_layer(module_name: str) -> str:
    """Returns the canonical name of a module."""
    return canonical_name(f"{module_name}.").removesuffix(".")


def canonical_tensors(tensors: Mapping[str, Tensor], *own_rules: Rules) -> Tensors:
    """Renames a state dict, and drops its batch counters, pixel statistics and anchors.

    Args:
        tensors: With the names of detectron2, torchvision, mmdetection or pytorchvideo.
        own_rules: They turn another format's names into those.

    Returns:
        The same tensors, not copies, by canonical name.
    """
    renamed = {canonical_name(name, *own_rules): tensor for name, tensor in tensors.items()}
    return {name: tensor for name, tensor in renamed.items() if not re.search(_BOOKKEEPING, name)}


def is_resnet(name: str) -> bool:
    """Returns whether a tensor or layer belongs to the ResNet's stem or stages.

    Args:
        name: A canonical name, such as ``res2.0.conv1.weight``.
    """
    return re.match(r"(stem|res\d)\.", name) is not None


def resnet_norms(tensors: Tensors) -> list[str]:
    """Returns the canonical names of the ResNet's norm layers."""
    gammas = [name for name in tensors if is_resnet(name) and name.endswith(".norm.weight")]
    return [name.removesuffix(".weight") for name in gammas]


def any_match(pattern: str, names: Iterable[str]) -> bool:
    """Returns whether the regular expression ``pattern`` occurs in any of ``names``."""
    return any(re.search(pattern, name) for name in names)


def compare_tensors(wanted: Tensors, offered: Tensors) -> str:
    """Returns how the file's tensors of one part differ from the model's, or "" if they fit."""
    for name, target in wanted.items():
        if name in offered and offered[name].shape != target.shape:
            return (
                f"{name} is {tuple(offered[name].shape)} in the file and "
                f"{tuple(target.shape)} in the model"
            )
    missing = [name for name in wanted if name not in offered]
    if missing:
        return f"the file lacks {capped(missing, 2)}"
    unexpected = [name for name in offered if name not in wanted]
    if unexpected:
        return f"the model has no place for {capped(unexpected, 2)}"
    return ""
