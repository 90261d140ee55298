"""The ResNet classifiers of the transformers library, and the ResNet inside its DETR."""

import json
from pathlib import Path

from ...errors import InputError
from ..contents import IMAGENET_MEAN, IMAGENET_STD, Weights, input_settings, not_a_plain_resnet
from ..published import licence_of
from ..rename import Tensors, any_match, canonical_tensors, is_resnet

_RULES = {
    r"^model\.backbone\.conv_encoder\.model\.": "",
    r"^classifier\.1\.": "linear.",
    r"^resnet\.embedder\.embedder\.": "stem.conv1.",
    r"\.convolution\.": ".",
    r"\.normalization\.": ".norm.",
}
for _index in range(4):
    _RULES[rf"^resnet\.encoder\.stages\.{_index}\.layers\."] = f"res{_index + 2}."
    _RULES[rf"\.layer\.{_index}\."] = f".conv{_index + 1}."
# The options of its ResNetConfig that no tensor shows, with a plain ResNet's values.
_PLAIN = {"hidden_act": "relu", "downsample_in_first_stage": False}


def matches(stored: Tensors) -> bool:
    return any_match(r"^resnet\.embedder\.|^model\.backbone\.conv_encoder\.model\.conv1\.w", stored)


def read(source: str, stored: Tensors, path: Path) -> Weights:
    """Interprets a ``ResNetForImageClassification`` or a DETR.

    Args:
        source: The name that the user gave.
        stored: By transformers' names.
        path: The file, beside which its config.json must lie.
    """
    tensors = canonical_tensors(stored, _RULES)
    kept = {name: x for name, x in tensors.items() if is_resnet(name) or name.startswith("linear.")}
    weights = Weights(source, kept, "BN", licence=licence_of(source))
    try:
        config = json.loads(path.with_name("config.json").read_bytes())
        changes = [key for key, value in _PLAIN.items() if config.get(key, value) != value]
        for label in range(weights.num_classes or 0):
            name = config["id2label"][str(label)]
            if name in weights.class_names:  # ImageNet has the bird and the machine as "crane".
                name = f"{name} ({label})"
            weights.class_names.append(name)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"Put the model's own config.json beside {path}.") from None
    if changes:
        raise not_a_plain_resnet(source, "ResNet", changes)
    weights.settings = input_settings(
        "RGB",
        IMAGENET_MEAN,
        IMAGENET_STD,
        stride_in_1x1=config.get("downsample_in_bottleneck", False),
    )
    return weights
