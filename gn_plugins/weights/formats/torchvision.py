"""torchvision's ResNets, and timm's, which have the same names and may have a config.json."""

import json
import re
from importlib import import_module
from pathlib import Path

from ...errors import InputError
from ..contents import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    Weights,
    input_settings,
    norm_kind,
    not_a_plain_resnet,
)
from ..rename import Tensors

# Tensors cannot tell these from timm's variants with other pooling or activations.
_PLAIN_ARCHITECTURE = r"((tv|ssl|swsl|ig)_)?(resnet\d+(_gn)?|wide_resnet\d+_2|resnext\d+_\d+x\d+d)"
# These change shapes, which loading checks, or act in training only.
_HARMLESS_ARGUMENT = (
    r"layers|channels|base_width|cardinality|num_classes|zero_init_last|drop_\w*rate"
)


def read(source: str, tensors: Tensors, folder: Path, checkpoint: dict) -> Weights:
    """Interprets a ResNet with torchvision's names.

    Args:
        source: The name that the user gave.
        tensors: By canonical name.
        folder: The file's folder, which may hold timm's config.json.
        checkpoint: All that the file holds.
    """
    settings = input_settings("RGB", IMAGENET_MEAN, IMAGENET_STD)
    weights = Weights(source, tensors, norm_kind(tensors), settings)
    if weights.norm == "GN":
        # The authors of weight standardization keep torchvision's names.
        weights.standardized = None
        weights.may_be_standardized = True
    if isinstance(checkpoint.get("arch"), str):  # timm's training script saves it.
        _require_plain(source, {"architecture": checkpoint["arch"]})
    path = folder / "config.json"
    if path.is_file():
        try:
            _apply_timm_config(weights, json.loads(path.read_bytes()))
        except InputError:
            raise
        except (ValueError, TypeError, AttributeError):
            raise InputError(
                f"{path} is not a valid timm config. Fetch it again or remove it."
            ) from None
    elif name := re.match(r"hf://timm/([^/@]+)", source):
        _apply_timm_config(weights, _config_from_timm(source, name[1]))
    return weights


def _config_from_timm(source: str, name: str) -> dict:
    """Stands in for config.json offline."""
    try:
        data = import_module("timm").get_pretrained_cfg(name).to_dict()
    except (ImportError, AttributeError, RuntimeError):
        raise InputError(
            f"{source} is cached without the config.json that says how its input was prepared. "
            "Run this once with a connection, or install a timm that knows this model."
        ) from None
    return {"architecture": name, "pretrained_cfg": data}


def _apply_timm_config(weights: Weights, config: dict) -> None:
    if "architecture" not in config:
        return  # Some other program's file.
    _require_plain(weights.source, config)
    weights.standardized = False
    data = config.get("pretrained_cfg", config)
    if "mean" in data and "std" in data:
        mean = [round(255 * value, 6) for value in data["mean"]]
        std = [round(255 * value, 6) for value in data["std"]]
        weights.settings = input_settings("RGB", mean, std)
    if isinstance(config.get("label_names"), list):
        weights.class_names = [str(name) for name in config["label_names"]]
    if config.get("global_pool", "avg") != "avg":
        weights.fine_tuning_only = f"its classifier was trained on {config['global_pool']} pooling"


def _require_plain(source: str, config: dict) -> None:
    changes = [
        name for name in config.get("model_args", {}) if not re.fullmatch(_HARMLESS_ARGUMENT, name)
    ]
    if changes or not re.fullmatch(_PLAIN_ARCHITECTURE, config["architecture"].partition(".")[0]):
        raise not_a_plain_resnet(source, config["architecture"], changes)
