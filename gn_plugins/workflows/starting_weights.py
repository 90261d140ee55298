"""Converts BN weights that a GN model is to start from, and keeps the result for the next run."""

import logging
from contextlib import suppress
from dataclasses import replace

import torch
from detectron2.config import CfgNode
from torch import Tensor
from torchvision.transforms import v2

from .. import __version__
from ..config import Settings, get_value, load_settings
from ..data.dataset import Dataset
from ..data.digests import digest, file_digest
from ..data.loaders import TrainingSamples, seeded_everywhere
from ..data.sampling import SampleStream
from ..errors import DamagedFile, InputError
from ..files import cache_folder
from ..modeling.norm_table import WIDE_GN
from ..tasks import task_of
from ..weights.contents import ADOPTED_KEYS, Weights
from ..weights.convert.convert import MIN_AGREEMENT
from ..weights.read import read_weights
from ..weights.rename import is_resnet
from ..weights.settings import resnet_settings
from .resnet_conversion import CLASSIFIER, convert_resnet, save_resnet

logger = logging.getLogger(__name__)

_SAMPLES, _BATCH, _LARGEST_SIDE = 160, 8, 224


def converted_backbone(settings: Settings, weights: Weights, train: Dataset) -> Weights:
    """The ResNet of ``weights`` with the config's GN, fitted on what the run will train on."""
    cfg, views = settings.cfg, _views(settings.cfg, train)
    groups = None if cfg.MODEL.RESNETS.NORM == WIDE_GN else cfg.MODEL.GN.NUM_GROUPS
    changes = resnet_settings(weights) | {key: get_value(cfg, key) for key in ADOPTED_KEYS}
    changes |= {"MODEL.RESNETS.NORM": cfg.MODEL.RESNETS.NORM, "MODEL.GN.NUM_GROUPS": groups or 32}
    if "linear.weight" in weights.tensors:
        changes |= {
            "MODEL.CLASSIFIER.NUM_CLASSES": weights.num_classes,
            "MODEL.CLASS_NAMES": weights.class_names,
        }
    elif not all(map(is_resnet, weights.tensors)):
        logger.info(
            f"Only the ResNet of {weights.source} is used. To keep its heads, run gn-plugins convert first."
        )
    key = digest(
        f"{__version__} {file_digest(weights.path)} {changes}".encode(), views.numpy().tobytes()
    )
    path = cache_folder() / "converted" / f"{key:016x}.pth"
    converted = None
    with suppress(DamagedFile):
        converted = read_weights(str(path)) if path.is_file() else None
    if converted is None:
        logger.info(
            f"Converting {weights.source} from BN to GN on the training data. The result is cached."
        )
        own = load_settings(CLASSIFIER).changed(changes | {"MODEL.DEVICE": cfg.MODEL.DEVICE})
        with seeded_everywhere(0):
            student = convert_resnet(
                own, weights, list(views.split(_BATCH)), groups, min_agreement=0
            )
        if student.gn_agreement < MIN_AGREEMENT:
            logger.warning(
                "The conversion is inaccurate. To keep BN, add: MODEL.RESNETS.NORM FrozenBN"
            )
        save_resnet(own, student, "linear.weight" in weights.tensors, path)
        converted = read_weights(str(path))
    return replace(converted, source=f"{weights.source}, converted to GN", files=weights.files)


def _views(cfg: CfgNode, train: Dataset) -> Tensor:
    """Augmented training samples as squares of one size. A clip gives its middle frame."""
    samples, stream = (
        TrainingSamples(train.records, task_of(cfg).mapper(cfg, True)),
        SampleStream([1] * len(train.records), 0),
    )
    views: list[Tensor] = []
    for place in range(_SAMPLES):
        if (image := samples[stream[place]].get("image")) is None:
            raise InputError(f"No readable training file was found in {train.source}.")
        image = image[:, image.shape[1] // 2] if image.dim() == 4 else image
        side = views[0].shape[-1] if views else min(*image.shape[1:], _LARGEST_SIDE)
        views.append(v2.functional.center_crop(v2.functional.resize(image, [side]), [side]))
    return torch.stack(views)
