"""Group Normalization for detectron2 and pytorchvideo."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import Predictor, load, train
    from .config.group_norm import use_group_norm
    from .config.optimizer import build_optimizer
    from .data.formats import register_format
    from .extensions import AUGMENTATIONS, HOOKS, register_config
    from .modeling import register_backbone, register_norm
    from .own_trainer import add_gn_config
    from .tasks import register_task
    from .video import classify_video, i3d_resnet
    from .weights.convert import convert_to_group_norm, load_converted, save_converted
    from .workflows.trainer import Trainer

__version__ = "0.4.0"
__all__ = [
    "AUGMENTATIONS",
    "HOOKS",
    "Predictor",
    "Trainer",
    "add_gn_config",
    "build_optimizer",
    "classify_video",
    "convert_to_group_norm",
    "i3d_resnet",
    "load",
    "load_converted",
    "register_backbone",
    "register_config",
    "register_format",
    "register_norm",
    "register_task",
    "save_converted",
    "train",
    "use_group_norm",
]

# Imported on first use, so that the torch-only parts work without detectron2.
_MODULES = {
    "AUGMENTATIONS": ".extensions",
    "HOOKS": ".extensions",
    "Predictor": ".api",
    "Trainer": ".workflows.trainer",
    "add_gn_config": ".own_trainer",
    "build_optimizer": ".config.optimizer",
    "convert_to_group_norm": ".weights.convert",
    "classify_video": ".video",
    "i3d_resnet": ".video",
    "load": ".api",
    "load_converted": ".weights.convert",
    "register_backbone": ".modeling",
    "register_config": ".extensions",
    "register_format": ".data.formats",
    "register_norm": ".modeling",
    "register_task": ".tasks",
    "save_converted": ".weights.convert",
    "train": ".api",
    "use_group_norm": ".config.group_norm",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)
