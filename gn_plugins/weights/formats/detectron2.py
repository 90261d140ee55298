"""detectron2's checkpoints, which say nothing themselves but often lie beside their run's config."""

import ast
from pathlib import Path
from typing import Any

from torch import Tensor

from ...config.yaml_file import read_settings
from ..contents import IMAGENET_MEAN, IMAGENET_STD, Weights, input_settings, is_resnext, norm_kind
from ..filters import STANDARDIZATION
from ..provenance import RECORDED_KEYS
from ..rename import is_resnet


def read(source: str, tensors: dict[str, Tensor], folder: Path, zoo: bool) -> Weights:
    """``zoo`` says that the file is from detectron2's model zoo, and that no BN in it was trained."""
    path = folder / "config.yaml"
    config = read_settings(path) if path.is_file() else {}
    settings = {key: _decoded(config[key]) for key in RECORDED_KEYS if key in config}
    if zoo and norm_kind(tensors) == "BN":
        settings = _zoo_settings(tensors) | settings
    weights = Weights(source, tensors, norm_kind(tensors), settings)
    # Our builders may have made it in a user's own trainer, and then the config has our keys.
    weights.standardized = bool(config.get(STANDARDIZATION)) if config else None
    if weights.norm == "GN" and config.get("MODEL.RESNETS.NORM") == "WN":
        weights.norm = "WN"
        weights.weight_norms = [
            n.removesuffix(".weight")
            for n in tensors
            if is_resnet(n) and n.endswith(".norm.weight")
        ]
    return weights


def _zoo_settings(tensors: dict[str, Tensor]) -> dict[str, Any]:
    """With frozen BN, the zoo's configs differ in these only by the backbone that they start from."""
    resnext = is_resnext(tensors)
    resnext_101 = resnext and "res4.23.conv1.weight" not in tensors
    std = IMAGENET_STD[::-1] if resnext_101 else (1, 1, 1)
    return input_settings("BGR", IMAGENET_MEAN[::-1], std, stride_in_1x1=not resnext)


def _decoded(value: Any) -> Any:
    """detectron2's YAML may hold a tuple as text."""
    try:
        return ast.literal_eval(value) if isinstance(value, str) else value
    except (ValueError, SyntaxError, MemoryError, RecursionError):
        return value
