"""Group Normalization for detectron2 and pytorchvideo."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .config import add_gn_config
    from .weights.calibrate import convert_to_group_norm

__version__ = "0.2.0"
__all__ = ["add_gn_config", "convert_to_group_norm"]

# Imported on first use, so that the torch-only parts work without detectron2.
_HOMES = {"add_gn_config": ".config", "convert_to_group_norm": ".weights.calibrate"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
