"""Turns a BN model into a GN one: a whole model into a run, or a ResNet into a single file."""

import logging
from dataclasses import replace
from pathlib import Path

from ..engine.checkpoint import read_weights
from ..engine.run_folder import RunFolder
from ..errors import InputError
from ..files import require_folder
from ..tasks import task_of
from ..weights.contents import Weights
from ..weights.settings import is_2d_resnet, propose_for_training
from .conversion import (
    CLASSIFIER,
    classifier_values,
    convert_model,
    convert_resnet,
    has_classifier,
    read_samples,
)
from .models import build_on_cpu
from .predictor import TrainedModel
from .request import Request, configure
from .resolve import Settings
from .unlabelled import read_unlabelled

logger = logging.getLogger(__name__)

_OTHER_WEIGHTS_FILES = (".pkl", ".pt", ".pyth", ".bin", ".ckpt", ".safetensors")


def convert(request: Request, data: str, out: Path, min_agreement: float) -> None:
    """Converts a BN model to GN.

    Args:
        request: Its ``weights`` are the BN model, and its ``config`` that of weights without one.
        data: The files to fit the GN model on.
        out: A new run's folder, or a .pth file for the ResNet alone.
        min_agreement: Below this agreement with the BN model, nothing is written.
    """
    if out.suffix in _OTHER_WEIGHTS_FILES:
        raise InputError(
            f"--out must be a folder for a run, or end in .pth for detectron2: not {out.name}."
        )
    folder = RunFolder(out)
    if out.suffix == ".pth":
        _convert_resnet(request, data, out, min_agreement)
    elif folder.config.exists() or folder.checkpoints():
        raise InputError(f"{out} already holds a run. Choose another --out.")
    else:
        with folder.claimed(resume=False):
            _convert_model(request, data, folder, min_agreement)


def _convert_model(request: Request, data: str, folder: RunFolder, min_agreement: float) -> None:
    source = _open_model(request)
    dataset = read_unlabelled([data], task_of(source.settings.cfg), request.root or "")
    cfg, checkpoint = convert_model(source, dataset, min_agreement, folder.final)
    folder.save(folder.final, checkpoint)
    folder.metrics.touch()
    folder.save_config(cfg)
    logger.info(
        f"Wrote {folder.path}. "
        f"Fine-tune it with: gn-plugins train {folder.config} --train DATA --out RUN"
    )


def _open_model(request: Request) -> TrainedModel:
    if request.config is not None:
        return TrainedModel.open(request)
    name = str(request.weights)
    if RunFolder(name).config.is_file():
        return TrainedModel.open(replace(request, config=name, weights=None))
    weights = read_weights(name)
    if weights.config is not None:
        return TrainedModel.of_checkpoint(request, weights, RunFolder(weights.path.parent))
    if not has_classifier(weights) or not is_2d_resnet(weights):
        raise InputError(
            f"{name} is not a ResNet that classifies images, so give its config with --config."
        )
    frozen = {"MODEL.RESNETS.NORM": "FrozenBN", "DATASETS.TRAIN": (), "DATASETS.TEST": ()}
    return TrainedModel(_classifier_settings(request, weights).changed(frozen), weights)


def _convert_resnet(request: Request, data: str, out: Path, min_agreement: float) -> None:
    if out.exists():
        raise InputError(f"{out} already exists. Choose another --out, such as resnet_gn.pth.")
    if request.config is not None:
        raise InputError(
            "A .pth file takes only the ResNet. "
            "To convert the model of --config, give a folder as --out."
        )
    weights = read_weights(str(request.weights))
    settings = _classifier_settings(replace(request, weights=None), weights)
    cfg = settings.cfg
    if cfg.MODEL.GN.CHANNELS_PER_GROUP or cfg.MODEL.RESNETS.NORM != "GN":
        raise InputError(
            "A .pth file has GN with a number of groups: set only MODEL.GN.NUM_GROUPS."
        )
    build_on_cpu(settings)  # Refuses a group count that does not divide.
    if not has_classifier(weights):
        logger.info(
            f"Only the ResNet of {weights.source} is converted. "
            "For a whole model, give a folder as --out."
        )
    dataset = read_unlabelled([data], task_of(cfg), request.root or "")
    batches, _ = task_of(cfg).inference.calibration(read_samples(cfg, dataset))
    require_folder(out.parent)
    convert_resnet(settings, weights, batches, cfg.MODEL.GN.NUM_GROUPS, min_agreement, out)
    logger.info(f"Wrote {out}. Fine-tune from it with: gn-plugins train CONFIG --weights {out}")


def _classifier_settings(request: Request, weights: Weights) -> Settings:
    """Returns the settings of the classifier that the ResNet in ``weights`` belongs to."""
    settings = configure(replace(request, config=CLASSIFIER).sources())
    if weights.norm not in ("BN", "BR"):
        raise InputError(
            f"{weights.source} has no BN to convert: its norm is {weights.norm or 'none'}."
        )
    if not is_2d_resnet(weights):
        raise InputError(f"{weights.source} is no ResNet for images, so give a folder as --out.")
    if weights.standardized or settings["MODEL.WEIGHT_STANDARDIZATION"]:
        raise InputError(
            "convert refits the filters, so it does not support MODEL.WEIGHT_STANDARDIZATION."
        )
    # The config here is ours, and says nothing about these weights.
    proposals = propose_for_training(settings.cfg, replace(weights, needs_explicit_settings=True))
    return settings.adopt(*proposals).changed(classifier_values(weights))
