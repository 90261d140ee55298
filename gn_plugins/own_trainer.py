"""Shipped configs and hf:// weights in a user's own detectron2 code."""

import io
import logging
import os
import tempfile
import uuid
from functools import cache
from pathlib import Path
from typing import IO, Any, ClassVar

import torch
import yaml
from detectron2.config import CfgNode
from detectron2.modeling import build_model
from detectron2.utils.file_io import PathHandler, PathManager

from . import config
from .errors import InputError
from .modeling.norm_table import GROUP_NORMS
from .weights.contents import ADOPTED_KEYS, RESNET, STRIDE_IN_1X1, Weights, backbone_kind
from .weights.load import load_weights
from .workflows.inputs import read_weights

logger = logging.getLogger(__name__)


def add_gn_config(cfg: CfgNode) -> None:
    """Adds the plugin's keys to a detectron2 config and registers its models.

    Afterwards ``cfg.merge_from_file`` and ``_BASE_`` also take the name of a shipped config, and
    ``DetectionCheckpointer`` loads an ``hf://`` name in ``cfg.MODEL.WEIGHTS``. A second call does
    nothing.

    Args:
        cfg: The result of ``get_cfg()``, which is changed in place. A config of your own class
            gets only the keys, unless that class derives from ``GNCfgNode``.
    """
    config.add_gn_config(cfg)
    if type(cfg) is CfgNode:
        # Plain assignment would make it a config key.
        object.__setattr__(cfg, "__class__", GNCfgNode)


class GNCfgNode(CfgNode):
    """A config that finds the shipped files, and that hf:// weights are checked against."""

    # detectron2 gives a PathHandler the name alone. It reads that name from cfg.MODEL just before,
    # so the config whose MODEL was read last is the one that is being loaded.
    last_read: ClassVar[CfgNode | None] = None

    def __getattr__(self, name: str) -> Any:
        if name == "MODEL":
            GNCfgNode.last_read = self
        return super().__getattr__(name)

    def merge_from_file(self, cfg_filename: str, allow_unsafe: bool = True) -> None:
        super().merge_from_file(_or_shipped(os.fspath(cfg_filename), ""), allow_unsafe)

    @classmethod
    def _open_cfg(cls, filename: str) -> IO[str]:
        """Returns the file's text, with full paths for the shipped configs in its ``_BASE_``."""
        with super()._open_cfg(filename) as file:
            tree = yaml.compose(file, yaml.SafeLoader)
        if not isinstance(tree, yaml.MappingNode) or "://" in str(filename):
            return super()._open_cfg(filename)
        for key, value in tree.value:
            if key.value == "_BASE_":
                bases = value.value if isinstance(value, yaml.SequenceNode) else [value]
                for base in bases:
                    base.value = _or_shipped(base.value, Path(filename).parent)
        return io.StringIO(yaml.serialize(tree))

    @classmethod
    def _decode_cfg_value(cls, value: Any) -> Any:
        # yacs merges only sections of one class, and the sections are plain CfgNodes.
        return CfgNode._decode_cfg_value(value)


def _or_shipped(name: str, folder: str | Path) -> str:
    """Returns the path of the shipped config ``name``, unless ``folder`` has such a file."""
    shipped = config.SHIPPED_CONFIGS / name.removeprefix("configs/")
    if shipped.is_file() and not Path(folder, name).is_file():
        return str(shipped)
    return name


class HubHandler(PathHandler):
    """Resolves an hf:// name to a checkpoint with the names of the config's own model."""

    def _get_supported_prefixes(self) -> list[str]:
        return ["hf://"]

    def _get_local_path(self, path: str, **kwargs: Any) -> str:
        cfg = GNCfgNode.last_read
        if cfg is None or path != cfg.MODEL.WEIGHTS:
            raise InputError(
                f"{path} can only be loaded from a config that it can be checked against. Call "
                "gn_plugins.add_gn_config(cfg) on the result of get_cfg(), set MODEL.WEIGHTS, "
                "and load cfg.MODEL.WEIGHTS."
            )
        weights = read_weights(path)
        _check_settings(cfg, weights)
        checkpoint = Path(_scratch_folder().name, f"{uuid.uuid4().hex}.pth")
        torch.save({"model": _tensors_for_model(cfg, weights)}, checkpoint)
        return str(checkpoint)


@cache
def _scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """Returns a folder that is removed when the process ends."""
    return tempfile.TemporaryDirectory(prefix="gn_plugins_")


def _check_settings(cfg: CfgNode, weights: Weights) -> None:
    """Refuses a config under which the tensors would load, but compute something else."""
    current = config.flatten(cfg)
    different = {
        key: value
        for key, value in weights.settings.items()
        if key in current and config.as_lists(value) != config.as_lists(current[key])
    }
    keys = [key for key in ADOPTED_KEYS if key != STRIDE_IN_1X1 or weights.has_bottlenecks]
    needed = {key: different[key] for key in keys if key in different}

    advice = ""
    is_resnet = backbone_kind(weights.tensors) == RESNET
    if is_resnet and weights.norm == "BN" and cfg.MODEL.RESNETS.NORM in GROUP_NORMS:
        needed["MODEL.RESNETS.NORM"] = "FrozenBN"
        advice = (
            "These are BN weights. To keep GN, use GN weights such as "
            "hf://timm/resnet50_gn.a1h_in1k, or `gn-plugins train`, which converts them. "
        )
    if needed:
        options = [word for pair in needed.items() for word in pair]
        raise InputError(
            f"{weights.source} was trained with other settings than the config's. {advice}"
            f"To use these weights, add this before the model is built: "
            f"cfg.merge_from_list({options})"
        )

    unknown = [key for key in keys if key not in weights.settings]
    if weights.standardized is None and weights.may_be_standardized:
        unknown.append("MODEL.WEIGHT_STANDARDIZATION")
    if unknown:
        logger.warning(f"{weights.source} does not record {', '.join(unknown)}. Check yours.")
    # Fine-tuning may change these, and nothing here tells it from evaluation.
    others = [f"{key} {value}" for key, value in different.items() if key not in ADOPTED_KEYS]
    if others and weights.num_classes is not None:
        logger.warning(f"To predict as it was trained, {weights.source} needs {', '.join(others)}.")


def _tensors_for_model(cfg: CfgNode, weights: Weights) -> dict[str, torch.Tensor]:
    """Returns the file's tensors that the config's model takes, by that model's names."""
    cfg = CfgNode(cfg)
    cfg.MODEL.DEVICE = "cpu"
    with torch.random.fork_rng(devices=[]):
        model = build_model(cfg)
    # Weights with NaN are refused, so NaN marks what was not loaded. The user's own model keeps
    # its initial values there.
    tensors = {name: x for name, x in model.state_dict().items() if x.is_floating_point()}
    for tensor in tensors.values():
        tensor.fill_(torch.nan)
    for line in load_weights(model, weights, cfg, evaluating=False):
        logger.info(line)
    return {name: tensor for name, tensor in tensors.items() if not tensor.isnan().any()}


PathManager.register_handler(HubHandler())
