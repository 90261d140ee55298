"""Turns a BN model into a GN one: a whole model into a run, or a ResNet into a single file."""

import logging
import random
from dataclasses import replace
from pathlib import Path

from detectron2.config import CfgNode

from ..config import flatten
from ..data.records import Sample
from ..engine.checkpoint import Checkpoint
from ..engine.distributed import Comm
from ..engine.run_folder import RunFolder
from ..errors import InputError, UnreadableFile, capped
from ..files import require_folder
from ..modeling.builders import parts_of
from ..modeling.norm_table import BATCH_NORMS, WIDE_GN
from ..tasks import task_of
from ..weights.contents import Weights
from ..weights.convert.samples import tensors_in
from ..weights.provenance import describe
from ..weights.settings import following_norms, is_2d_resnet, propose_for_training
from .conversion import (
    CLASSIFIER,
    classifier_values,
    convert_resnet,
    fit_group_norm,
    has_classifier,
)
from .inputs import read_unlabelled, read_weights
from .models import build_on_cpu
from .predictor import Predictor, TrainedModel
from .request import Request, configure
from .resolve import Settings

logger = logging.getLogger(__name__)

_OTHER_WEIGHTS_FILES = (".pkl", ".pt", ".pyth", ".bin", ".ckpt", ".safetensors")
# The conversion reads the model's structure from its gradients, which these would hide.
_PLAIN_MODEL = {
    "MODEL.GN.BATCHING": "apart",
    "MODEL.GN.RECOMPUTE": "none",
    "MODEL.GN.CHANNELS_LAST": False,
    "MODEL.GN.COMPILE": False,
}
_FEWEST_FILES = 10
_MOST_FILES = 300
# A CPU takes minutes over this many values: 300 photos of 448x448, or 56 of 800x1333.
_MOST_VALUES_ON_A_CPU = 300 * 3 * 448 * 448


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
    classes = source.classes_for(None)
    teacher = Predictor(source.settings.changed(_PLAIN_MODEL), source.weights, classes)
    settings = teacher.settings.changed({key: source.settings[key] for key in _PLAIN_MODEL})
    norms = {part.norm_key: WIDE_GN for part in parts_of(settings.cfg) if part.norm in BATCH_NORMS}
    if not norms or settings.lazy is not None:
        raise InputError(
            f"The config of {request.weights} names no BN to convert. For a Python config, or a "
            "part that has its own BN, use gn_plugins.convert_to_group_norm."
        )
    is_deformable = any(settings["MODEL.RESNETS.DEFORM_ON_PER_STAGE"])
    if settings["MODEL.WEIGHT_STANDARDIZATION"] or is_deformable:
        raise InputError(
            "convert rescales the filters, so it takes neither deformable nor standardized convs."
        )
    settings = settings.changed(norms | {"MODEL.WEIGHTS": str(folder.final.absolute())})
    settings = settings.changed(following_norms(settings.cfg))
    cfg = settings.cfg
    task = task_of(cfg)
    model = build_on_cpu(settings)

    batches, forward = task.inference.calibration(_read_samples(cfg, data, request.root or ""))
    teacher.model.to(Comm().device(cfg.MODEL.DEVICE))
    student = fit_group_norm(teacher.model, batches, forward, min_agreement)
    if unplaced := student.state_dict().keys() ^ model.state_dict().keys():
        raise InputError(
            "No config builds the converted model, which differs in "
            f"{capped(sorted(unplaced), 2)}. Use gn_plugins.convert_to_group_norm on it."
        )
    model.load_state_dict(student.state_dict())

    record = describe(cfg, model, task.config.recorded_keys(cfg))
    checkpoint = Checkpoint(model.state_dict(), record, flatten(cfg), source.weights.files)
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
    batches, _ = task_of(cfg).inference.calibration(_read_samples(cfg, data, request.root or ""))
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


def _read_samples(cfg: CfgNode, data: str, root: str) -> list[Sample]:
    """Returns test samples of a seeded choice of the files, so that no subfolder stands for all."""
    task = task_of(cfg)
    dataset = read_unlabelled([data], task, root)
    mapper = task.data.mapper(cfg, False)
    failures = [f"{name}: {reason}" for name, reason in dataset.skipped]
    samples = []
    values = 0
    for record in random.Random(0).sample(dataset.records, len(dataset.records)):
        try:
            samples.append(mapper(record))
        except UnreadableFile as error:
            failures.append(str(error))
            continue
        values += sum(tensor.numel() for tensor in tensors_in(samples[-1]))
        is_slow = cfg.MODEL.DEVICE == "cpu" and values > _MOST_VALUES_ON_A_CPU
        if len(samples) == _MOST_FILES or (is_slow and len(samples) >= 3 * _FEWEST_FILES):
            break
    for failure in failures:
        if not cfg.DATALOADER.SKIP_BAD:
            raise InputError(f"{failure}. Remove it, or add --skip-bad.")
        logger.warning(f"Passing over {failure}")
    if len(samples) < _FEWEST_FILES:
        raise InputError(
            f"{data} has {len(samples)} {task.data.files_name}. "
            f"At least {_FEWEST_FILES} are needed; {_MOST_FILES} is best."
        )
    return samples
