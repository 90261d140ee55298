"""What the plugin needs in a user's own detectron2 code: its keys, and models that check things."""

import tempfile
import uuid
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.utils.file_io import PathHandler, PathManager
from torch import nn

from . import config
from .config.node import GNCfgNode
from .config.serving import KeyGuard
from .errors import InputError

# The functions below import what reads weights only when they need it, since that takes a while.


def add_gn_config(cfg: CfgNode) -> None:
    """Adds the plugin's keys to a detectron2 config and registers its models.

    Afterwards the config builds the plugin's models in place of detectron2's, ``merge_from_file``
    and ``_BASE_`` also take the name of a shipped config, and ``DetectionCheckpointer`` loads
    ``hf://`` names. A second call does nothing.

    Args:
        cfg: The result of ``get_cfg()``, which is changed in place. A config of your own class
            gets only the keys and the checks, unless that class derives from ``GNCfgNode``.
    """
    config.add_gn_config(cfg)
    vars(cfg).update(guard=_guard, upgrade=_upgraded_values)
    if type(cfg) is CfgNode:
        # Plain assignment would make it a config key.
        object.__setattr__(cfg, "__class__", GNCfgNode)
    if isinstance(cfg, GNCfgNode):
        cfg.merge_from_list([])


def _upgraded_values(saved: config.Values) -> config.Values:
    """Returns the values that change when a run's config is brought to today's format."""
    from .engine.checkpoint import upgrade_run_config

    return {key: new for key, new in upgrade_run_config(saved).items() if saved.get(key) != new}


def _guard(cfg: CfgNode, backbone: Any) -> None:
    """Has a backbone refuse keys that are ignored, record its settings, and check its weights."""
    for module in backbone.modules():  # Only the outermost backbone is shown the samples.
        if inner := vars(module).pop("key_guard", None):
            for hook in inner.hooks:
                hook.remove()
    if cfg.MODEL.PYTHON_CONFIG:
        raise InputError(
            f"{cfg.MODEL.PYTHON_CONFIG} built this run's model, and this needs gn_plugins.train or "
            "gn_plugins.load with that file as the config."
        )
    cfg = CfgNode(cfg).clone()
    backbone.key_guard = KeyGuard(cfg)
    backbone.key_guard.hooks = [
        backbone.register_forward_pre_hook(backbone.key_guard),
        backbone.register_state_dict_post_hook(partial(_record, cfg)),
        backbone.register_load_state_dict_pre_hook(partial(_check, cfg)),
    ]


def _record(cfg: CfgNode, backbone: nn.Module, state: Any, prefix: str, metadata: dict) -> None:
    from .weights.describe import describe
    from .weights.provenance import RECORDED_KEYS

    metadata["gn_plugins"] = describe(cfg, nn.ModuleDict({"backbone": backbone}), RECORDED_KEYS)


def _check(
    cfg: CfgNode, backbone: nn.Module, state: Any, prefix: str, metadata: dict, *_: Any
) -> None:
    from .workflows.stock_loading import check_weights

    check_weights(cfg, backbone, state, prefix, metadata.get("gn_plugins"))


class HubHandler(PathHandler):
    """Resolves an hf:// name to a checkpoint that detectron2's checkpointer can load."""

    def _get_supported_prefixes(self) -> list[str]:
        return ["hf://"]

    def _get_local_path(self, path: str, **kwargs: Any) -> str:
        from .workflows.stock_loading import as_stock_checkpoint

        checkpoint = Path(_scratch_folder().name, f"{uuid.uuid4().hex}.pth")
        torch.save(as_stock_checkpoint(path), checkpoint)
        return str(checkpoint)


@cache
def _scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """Returns a folder that is removed when the process ends."""
    return tempfile.TemporaryDirectory(prefix="gn_plugins_")


PathManager.register_handler(HubHandler())
