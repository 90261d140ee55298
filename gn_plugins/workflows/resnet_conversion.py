"""Converts a ResNet alone to GN, as the backbone of a classifier."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..config import SHIPPED_CONFIGS, Settings
from ..engine.distributed import World
from ..files import replacing
from ..modeling.norm_settings import GN_DEFAULTS
from ..tasks import task_of
from ..weights.contents import Weights
from ..weights.load import load_weights
from ..weights.provenance import describe
from ..weights.rename import canonical_tensors, is_resnet
from .calibration import fit_group_norm
from .models import build_on_cpu

CLASSIFIER = str(SHIPPED_CONFIGS / "imagenet/resnet_50_gn.yaml")


def convert_resnet(
    settings: Settings,
    weights: Weights,
    batches: list[Tensor],
    groups: int | None,
    min_agreement: float,
) -> Any:
    """``settings`` describe the GN classifier, and ``batches`` are its uint8 images."""
    usual = {f"MODEL.GN.{name}": value for name, value in GN_DEFAULTS.items()}
    frozen = settings.changed(usual | {"MODEL.RESNETS.NORM": "FrozenBN"})
    teacher = build_on_cpu(frozen)
    load_weights(teacher, weights, frozen.cfg, evaluating=False)
    teacher.to(World().device(settings["MODEL.DEVICE"]))
    forward = _logits if "linear.weight" in weights.tensors else _pooled_features
    return fit_group_norm(teacher, batches, forward, min_agreement, groups)


def save_resnet(settings: Settings, student: Any, with_classifier: bool, path: Path) -> None:
    cfg, tensors = settings.cfg, canonical_tensors(student.cpu().state_dict())
    content = {
        "model": {
            name: t.contiguous()
            for name, t in tensors.items()
            if with_classifier or is_resnet(name)
        },
        "matching_heuristics": True,  # Lets detectron2 find these bare names inside an FPN or a C4 model.
        "gn_plugins": describe(cfg, student, task_of(cfg).recorded_keys(cfg)),
    }
    with replacing(path) as file:
        torch.save(content, file)


def _logits(classifier: Any, views: Tensor) -> Tensor:
    return classifier.linear(_pooled_features(classifier, views))


def _pooled_features(classifier: Any, views: Tensor) -> Tensor:
    return classifier.backbone(classifier.normalize(views))["res5"].mean(dim=(2, 3))
