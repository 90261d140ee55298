"""Turns a BN model into a GN one: a whole model into a new run, or a ResNet into a file for detectron2."""

import logging
from dataclasses import replace
from pathlib import Path

from ..config import Changes, Settings, flatten
from ..config.run_config import dump_run_config
from ..engine.distributed import World
from ..engine.run_folder import RunFolder
from ..errors import InputError, capped
from ..files import replacing, require_folder
from ..modeling.builders import parts_of
from ..modeling.norm_table import BATCH_NORMS, WIDE_GN
from ..tasks import task_of
from ..weights.contents import Weights
from ..weights.provenance import describe
from ..weights.read import read_weights
from ..weights.settings import is_2d_resnet, needed_settings, resnet_settings, with_norms
from .calibration import fit_group_norm, read_samples
from .models import build_on_cpu
from .predictor import Predictor
from .request import Request, configure
from .resnet_conversion import CLASSIFIER, convert_resnet, save_resnet
from .trained_weights import TrainedWeights

logger = logging.getLogger(__name__)

_OTHER_WEIGHTS_FILES = (".pkl", ".pt", ".pyth", ".bin", ".ckpt", ".safetensors")
# The conversion reads the model's structure from its gradients, which these would hide.
_PLAINLY = {
    "MODEL.GN.BATCHING": "apart",
    "MODEL.GN.RECOMPUTE": "none",
    "MODEL.GN.CHANNELS_LAST": False,
    "MODEL.GN.COMPILE": False,
}


def convert(request: Request, data: str, out: Path, min_agreement: float) -> None:
    """``request.weights`` is the BN model, and ``request.config`` its config if it has none of its own."""
    if out.suffix in _OTHER_WEIGHTS_FILES:
        raise InputError(
            f"--out must be a folder for a run, or end in .pth for detectron2: not {out.name}."
        )
    if out.suffix == ".pth":
        _convert_resnet(request, data, out, min_agreement)
    elif RunFolder(out).config.exists() or RunFolder(out).checkpoints():
        raise InputError(f"{out} already holds a run. Choose another --out.")
    else:
        with RunFolder(out).claimed(resume=False):
            _convert_model(request, data, RunFolder(out), min_agreement)


def _convert_model(request: Request, data: str, folder: RunFolder, min_agreement: float) -> None:
    source = _open_model(request)
    teacher = Predictor(source.settings.changed(_PLAINLY), source.weights, source.classes_for(None))
    settings = teacher.settings.changed({key: source.settings[key] for key in _PLAINLY})
    norms = {part.norm_key: WIDE_GN for part in parts_of(settings.cfg) if part.norm in BATCH_NORMS}
    if not norms or settings.lazy is not None:
        raise InputError(
            f"The config of {request.weights} names no BN to convert. For a Python config, or a part "
            "that has its own BN, use gn_plugins.convert_to_group_norm."
        )
    if settings["MODEL.WEIGHT_STANDARDIZATION"] or any(
        settings["MODEL.RESNETS.DEFORM_ON_PER_STAGE"]
    ):
        raise InputError(
            "convert rescales the filters, so it takes neither deformable nor standardized convs."
        )
    settings = settings.changed(
        with_norms(settings, norms) | {"MODEL.WEIGHTS": str(folder.final.absolute())}
    )
    cfg, task, model = settings.cfg, task_of(settings.cfg), build_on_cpu(settings)
    batches, forward = task.calibration(read_samples(cfg, data, request.root or "", folder.path))
    student = fit_group_norm(
        teacher.model.to(World().device(cfg.MODEL.DEVICE)), batches, forward, min_agreement
    )
    if unplaced := student.state_dict().keys() ^ model.state_dict().keys():
        raise InputError(
            f"No config builds the converted model, which differs in {capped(sorted(unplaced), 2)}. "
            "Use gn_plugins.convert_to_group_norm on it."
        )
    model.load_state_dict(student.state_dict())
    record = describe(cfg, model, task.recorded_keys(cfg))
    folder.save(
        folder.final,
        {
            "model": model.state_dict(),
            "gn_plugins": record,
            "files": source.weights.files,
            "config": flatten(cfg),
        },
    )
    folder.metrics.touch()
    with replacing(folder.config) as file:
        file.write(dump_run_config(cfg, folder.final).encode())
    logger.info(
        f"Wrote {folder.path}. Fine-tune it with: gn-plugins train {folder.config} --train DATA --out RUN"
    )


def _open_model(request: Request) -> TrainedWeights:
    if request.config is not None:
        return TrainedWeights.open(request)
    source = str(request.weights)
    if RunFolder(source).config.is_file():
        return TrainedWeights.open(replace(request, config=source, weights=None))
    weights = read_weights(source)
    if weights.config is not None:
        return TrainedWeights.open(replace(request, config=str(weights.path), weights=None))
    if "linear.weight" not in weights.tensors or not is_2d_resnet(weights):
        raise InputError(
            f"{source} is not a ResNet that classifies images, so give its config with --config."
        )
    settings = _classifier_settings(configure(replace(request, config=CLASSIFIER)), weights)
    frozen = {"MODEL.RESNETS.NORM": "FrozenBN", "DATASETS.TRAIN": (), "DATASETS.TEST": ()}
    return TrainedWeights(settings.changed(frozen), weights)


def _convert_resnet(request: Request, data: str, out: Path, min_agreement: float) -> None:
    if out.exists():
        raise InputError(f"{out} already exists. Choose another --out, such as resnet_gn.pth.")
    if request.config is not None:
        raise InputError(
            "A .pth file takes only the ResNet. To convert the model of --config, give a folder as --out."
        )
    settings, weights = (
        configure(replace(request, config=CLASSIFIER, weights=None)),
        read_weights(str(request.weights)),
    )
    settings = _classifier_settings(settings, weights)
    cfg, task, has_classifier = (
        settings.cfg,
        task_of(settings.cfg),
        "linear.weight" in weights.tensors,
    )
    if cfg.MODEL.GN.CHANNELS_PER_GROUP or cfg.MODEL.RESNETS.NORM != "GN":
        raise InputError(
            "A .pth file has GN with a number of groups: set only MODEL.GN.NUM_GROUPS."
        )
    build_on_cpu(settings)  # Refuses a group count that does not divide.
    if not has_classifier:
        logger.info(
            f"Only the ResNet of {weights.source} is converted. For a whole model, give a folder as --out."
        )
    batches, _ = task.calibration(read_samples(cfg, data, request.root or "", out))
    require_folder(out.parent)
    student = convert_resnet(settings, weights, batches, cfg.MODEL.GN.NUM_GROUPS, min_agreement)
    save_resnet(settings, student, has_classifier, out)
    logger.info(f"Wrote {out}. Fine-tune from it with: gn-plugins train CONFIG --weights {out}")


def _classifier_settings(settings: Settings, weights: Weights) -> Settings:
    """Of the classifier that the ResNet in these weights belongs to."""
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
    weights.needs_explicit_settings = (
        True  # The config here is ours, and says nothing about these weights.
    )
    changes: Changes = resnet_settings(weights) | needed_settings(settings, weights, None)
    if "linear.weight" in weights.tensors:
        changes |= {
            "MODEL.CLASSIFIER.NUM_CLASSES": weights.num_classes,
            "MODEL.CLASS_NAMES": weights.class_names,
        }
    weights.needs_explicit_settings = False
    return settings.changed(changes)
