"""detectron2's checkpoints, which say nothing themselves but often lie beside their run's config."""

import ast
from pathlib import Path
from typing import Any

from torch import Tensor

from ...config.yaml_file import read_settings
from ..contents import Weights, norm_kind
from ..filters import STANDARDIZATION
from ..provenance import RECORDED_KEYS
from ..rename import is_resnet


def read(source: str, tensors: dict[str, Tensor], folder: Path) -> Weights:
    path = folder / "config.yaml"
    config = read_settings(path) if path.is_file() else {}
    settings = {key: _decoded(config[key]) for key in RECORDED_KEYS if key in config}
    weights = Weights(source, tensors, norm_kind(tensors), settings)
    # Our builders may have made it in a user's own trainer, and then the config has our keys.
    weights.standardized = bool(config.get(STANDARDIZATION)) if config else None
    if weights.norm == "GN" and config.get("MODEL.RESNETS.NORM") == "WN":
        weights.norm = "WN"
        weights.weight_norms = [
            n.removesuffix(".weight") for n in tensors if is_resnet(n) and n.endswith(".norm.weight")
        ]
    return weights


def _decoded(value: Any) -> Any:
    """detectron2's YAML may hold a tuple as text."""
    try:
        return ast.literal_eval(value) if isinstance(value, str) else value
    except (ValueError, SyntaxError):
        return value
