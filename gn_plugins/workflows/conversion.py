"""Fits GN to a BN model on the user's files, for ``convert`` and for the start of a run."""

import logging
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn
from torchvision.transforms import v2

from .. import __version__
from ..config import SHIPPED_CONFIGS, Values, get_value, read_config
from ..data.dataset import Dataset
from ..data.digests import digest, file_digest
from ..data.loaders import TrainingSamples, seeded_everywhere
from ..data.sampling import SampleStream
from ..engine.distributed import Comm
from ..errors import DamagedFile, InputError, PoorConversion
from ..files import cache_folder, replacing
from ..modeling.norm_settings import GN_DEFAULTS
from ..modeling.norm_table import WIDE_GN
from ..progress import progress
from ..tasks import task_of
from ..weights.contents import ADOPTED_KEYS, Weights
from ..weights.convert import convert_to_group_norm
from ..weights.convert.convert import MIN_AGREEMENT
from ..weights.convert.samples import Forward
from ..weights.load import load_weights
from ..weights.provenance import describe
from ..weights.rename import canonical_tensors, is_resnet
from ..weights.settings import resnet_settings
from .inputs import read_weights
from .models import build_on_cpu
from .resolve import Settings, resolve

logger = logging.getLogger(__name__)

# A ResNet alone is converted as the backbone of this classifier.
CLASSIFIER = str(SHIPPED_CONFIGS / "imagenet/resnet_50_gn.yaml")
_SAMPLES = 160
_BATCH = 8
_LARGEST_SIDE = 224


def converted_backbone(cfg: CfgNode, weights: Weights, train: Dataset) -> Weights:
    """Returns the ResNet of ``weights`` with the config's GN, fitted on ``train`` and cached."""
    views = _training_views(cfg, train)
    groups = None if cfg.MODEL.RESNETS.NORM == WIDE_GN else cfg.MODEL.GN.NUM_GROUPS
    values = classifier_values(weights) | {key: get_value(cfg, key) for key in ADOPTED_KEYS}
    values |= {"MODEL.RESNETS.NORM": cfg.MODEL.RESNETS.NORM, "MODEL.GN.NUM_GROUPS": groups or 32}
    if not has_classifier(weights) and not all(map(is_resnet, weights.tensors)):
        logger.info(
            f"Only the ResNet of {weights.source} is used. "
            "To keep its heads, run gn-plugins convert first."
        )
    description = f"{__version__} {file_digest(weights.path)} {values}"
    key = digest(description.encode(), views.numpy().tobytes())
    path = cache_folder() / "converted" / f"{key:016x}.pth"

    converted = None
    if path.is_file():
        with suppress(DamagedFile):
            converted = read_weights(str(path))
    if converted is None:
        logger.info(
            f"Converting {weights.source} from BN to GN on the training data. The result is cached."
        )
        settings = resolve(read_config(CLASSIFIER))
        settings = settings.changed(values | {"MODEL.DEVICE": cfg.MODEL.DEVICE})
        with seeded_everywhere(0):
            agreement = convert_resnet(settings, weights, views.split(_BATCH), groups, 0, path)
        if agreement < MIN_AGREEMENT:
            logger.warning(
                "The conversion is inaccurate. To keep BN, add: MODEL.RESNETS.NORM FrozenBN"
            )
        converted = read_weights(str(path))
    return replace(converted, source=f"{weights.source}, converted to GN", files=weights.files)


def has_classifier(weights: Weights) -> bool:
    return "linear.weight" in weights.tensors


def classifier_values(weights: Weights) -> Values:
    """Returns the shape and the classes of the classifier that a ResNet belongs to."""
    values = resnet_settings(weights)
    if has_classifier(weights):
        values["MODEL.CLASSIFIER.NUM_CLASSES"] = weights.num_classes
        values["MODEL.CLASS_NAMES"] = weights.class_names
    return values


def convert_resnet(
    settings: Settings,
    weights: Weights,
    batches: Iterable[Tensor],
    groups: int | None,
    min_agreement: float,
    path: Path,
) -> float:
    """Converts a ResNet, and saves it in a file that detectron2 also loads.

    Args:
        settings: Those of the GN classifier.
        weights: The BN ResNet, with or without its classifier.
        batches: uint8 images of shape (N, 3, H, W).
        groups: The number of groups, or None to choose it for each layer.
        min_agreement: Below this agreement with the BN model, ``InputError`` is raised.
        path: The file to write.

    Returns:
        The agreement with the BN model.
    """
    usual = {f"MODEL.GN.{name}": value for name, value in GN_DEFAULTS.items()}
    frozen = settings.changed(usual | {"MODEL.RESNETS.NORM": "FrozenBN"})
    teacher = build_on_cpu(frozen)
    load_weights(teacher, weights, frozen.cfg, evaluating=False)
    teacher.to(Comm().device(settings["MODEL.DEVICE"]))
    forward = _logits if has_classifier(weights) else _pooled_features
    student = fit_group_norm(teacher, batches, forward, min_agreement, groups)

    cfg = settings.cfg
    tensors = canonical_tensors(student.cpu().state_dict())
    kept = [name for name in tensors if has_classifier(weights) or is_resnet(name)]
    contents = {
        "model": {name: tensors[name].contiguous() for name in kept},
        # Lets detectron2 find these bare names inside an FPN or a C4 model.
        "matching_heuristics": True,
        "gn_plugins": describe(cfg, student, task_of(cfg).config.recorded_keys(cfg)),
    }
    with replacing(path) as file:
        torch.save(contents, file)
    return student.gn_agreement


def fit_group_norm(
    teacher: nn.Module,
    batches: Iterable[Any],
    forward: Forward | None,
    min_agreement: float,
    groups: int | None = None,
) -> Any:
    """Calls ``convert_to_group_norm`` with a progress bar, and logs its warnings and agreement."""
    with progress(None, "Converting") as bar, warnings.catch_warnings(record=True) as caught:

        def advance(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", category=UserWarning, module="gn_plugins")
        try:
            student = convert_to_group_norm(
                teacher,
                batches,
                num_groups=groups,
                forward=forward,
                min_agreement=min_agreement,
                progress=advance,
            )
        except PoorConversion as error:
            remedy = ""
            if groups is not None:
                remedy = " For the conversion's own group counts, give a folder as --out."
            raise InputError(error.explained("--min-agreement ", remedy)) from None
    for warning in caught:
        logger.warning(f"Warning: {warning.message}.")
    logger.info(f"Agreement with the BN model on held-out files: {student.gn_agreement:.2f} of 1")
    return student


def _training_views(cfg: CfgNode, train: Dataset) -> Tensor:
    """Returns augmented training samples as uint8 (N, 3, S, S). A clip gives its middle frame."""
    samples = TrainingSamples(train.records, task_of(cfg).data.mapper(cfg, True))
    stream = SampleStream([1] * len(train.records), 0)
    views = []
    side = 0
    for place in range(_SAMPLES):
        image = samples[stream[place]].get("image")
        if image is None:
            raise InputError(f"No readable training file was found in {train.source}.")
        if image.dim() == 4:
            image = image[:, image.shape[1] // 2]
        side = side or min(*image.shape[1:], _LARGEST_SIDE)
        views.append(v2.functional.center_crop(v2.functional.resize(image, [side]), [side]))
    return torch.stack(views)


def _logits(classifier: Any, views: Tensor) -> Tensor:
    return classifier.linear(_pooled_features(classifier, views))


def _pooled_features(classifier: Any, views: Tensor) -> Tensor:
    return classifier.backbone(classifier.normalize(views))["res5"].mean(dim=(2, 3))
