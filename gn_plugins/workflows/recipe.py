"""Chooses the recipe for a run that is given no config, from its data and the machine."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from detectron2.config import CfgNode

from ..config import ConfigSource, Origin, Proposal, Rule, Values, flatten, get_value, read_config
from ..config.schedule import at_length
from ..data.dataset import Dataset, joined
from ..data.records import Annotation, Record
from ..engine.checkpoint import read_weights
from ..engine.devices import usable_cores
from ..engine.run_folder import RunFolder
from ..errors import InputError
from ..modeling.backbones.traits import traits_of
from ..modeling.builders import inapplicable_settings
from ..modeling.norm_table import BATCH_NORMS, WIDE_GN
from ..ops.backends import cpu_has_bf16
from ..tasks import task_for, task_of
from ..tasks.recipe import Hardware, Recipe
from ..weights.classes import match_classes
from ..weights.contents import Weights
from ..weights.fetch import fetch
from ..weights.rename import any_match, is_resnet
from ..weights.settings import is_2d_resnet, resnet_settings
from .conversion import saved_settings, wide_norms_for
from .models import adopt_weights
from .predictor import TrainedModel
from .request import Request, with_device
from .resolve import resolve

logger = logging.getLogger(__name__)

_NORM = "MODEL.RESNETS.NORM"
_HOLD_OUT = 0.1
_MOST_HELD_OUT = 2000
_FEWEST_TO_CHOOSE_BY = 10
_FEWEST_TO_CONVERT_ON = 20
_MOST_WORKERS = 8
_LONGER_FROM_SCRATCH = 3
# The published models are about ten times the work of the CPU recipes'.
_CORE_MINUTES_FOR_PUBLISHED = 240
_LAST_MODEL = {"TEST.KEEP_BEST": False, "TEST.EVAL_PERIOD": 0}
# Keys below MODEL that are about the data, the training or the machine, and not the weights.
_OF_THE_RECIPE = (
    "MODEL.WEIGHTS",
    "MODEL.INITIAL_WEIGHTS",
    "MODEL.TRAINED_WEIGHTS",
    "MODEL.DEVICE",
    "MODEL.CLASS_NAMES",
    "MODEL.CATEGORY_IDS",
    "MODEL.GN.RECOMPUTE",
    "MODEL.GN.CHANNELS_LAST",
    "MODEL.GN.BATCHING",
    "MODEL.GN.COMPILE",
    "MODEL.RPN.PRE_NMS_TOPK_TRAIN",
    "MODEL.RPN.POST_NMS_TOPK_TRAIN",
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE",
    "MODEL.ROI_HEADS.POSITIVE_FRACTION",
    "MODEL.ROI_HEADS.JITTERED_BOXES",
    "MODEL.ROI_HEADS.IOU_SCORES",
    "MODEL.ROI_HEADS.SCORE_THRESH_TEST",
)
_IMAGE_SIZES = (
    "INPUT.MIN_SIZE_",
    "INPUT.MAX_SIZE_",
    "INPUT.CROP_SIZE",
    "INPUT.SMALL_IMAGES",
    "INPUT.TILE",
    "INPUT.STRETCH",
    "INPUT.VALUE_RANGE",
    "TEST.BOTH_SHAPES",
)
_FROM_SCRATCH = {
    "MODEL.WEIGHTS": "",
    "MODEL.BACKBONE.FREEZE_AT": 0,
    "SOLVER.BACKBONE_LR_FACTOR": 1.0,
}


def choose_recipe(
    command_line: ConfigSource,
    datasets: Sequence[Dataset],
    processes: int,
    minutes: float | None = None,
) -> tuple[list[ConfigSource], Weights | None, list[str]]:
    """Chooses a shipped config and the changes to it, and reads the weights to start from.

    Args:
        command_line: The user's own settings.
        datasets: The training sets, all with the same classes.
        processes: The number of processes that will train.
        minutes: How long the run may take, if the user has said so.

    Returns:
        The sources that go before ``command_line``, the weights if there are any, and the
        choices in words.
    """
    data = _joined(datasets)
    task = task_for(data)
    task.data.require_labels(data)
    device = with_device(resolve([command_line]), training=True)["MODEL.DEVICE"]
    hardware = _hardware(device, processes)
    recipe = task.config.recipe(data, hardware)
    files = read_config(recipe.config)
    shipped = resolve(files).cfg
    # The user's values, over a recipe that holds out data and does not flip.
    safe = {"DATASETS.HOLD_OUT": _HOLD_OUT, "INPUT.RANDOM_FLIP": "none"}
    requested = resolve([*files, ConfigSource(Origin.PLUGIN, "", safe), command_line]).cfg

    pretrained_key = traits_of(requested).pretrained_key
    brings_weights = pretrained_key and get_value(requested, pretrained_key)

    weights = None
    core_minutes = (minutes or 0) * hardware.cores
    has_time = hardware.gpu_memory or core_minutes >= _CORE_MINUTES_FOR_PUBLISHED
    if recipe.published and has_time and "MODEL.WEIGHTS" not in command_line.values:
        weights = _published_model(recipe.published, data)
    weights = weights or _initial_weights(requested.MODEL.WEIGHTS, shipped.MODEL.WEIGHTS)
    if weights is not None and weights.config is not None and not _suits(weights, data):
        weights = weights.without_stuff()
    values = dict(recipe.changes)
    samples = recipe.samples
    if weights is None:
        if shipped.MODEL.WEIGHTS and not brings_weights:
            values |= _FROM_SCRATCH | recipe.from_scratch
            samples *= _LONGER_FROM_SCRATCH
    elif weights.config is not None and _suits(weights, data):
        values = _model_of(weights, recipe, data, requested)
    elif shipped.MODEL.WEIGHTS and is_2d_resnet(weights):
        values |= _backbone_of(weights)
        if recipe.freezes_bn and weights.norm == "BN" and _NORM not in command_line.values:
            values[_NORM] = "FrozenBN"
            recipe.reasons.append("The backbone keeps its BN, frozen. The FPN and heads have GN.")
        if weights.config is not None:  # The rest is of another task.
            weights.tensors = {name: t for name, t in weights.tensors.items() if is_resnet(name)}
    if samples:
        values |= at_length(shipped, math.ceil(samples / shipped.SOLVER.IMS_PER_BATCH))
    values["DATALOADER.NUM_WORKERS"] = _count_workers(hardware, data)
    if requested.DATASETS.HOLD_OUT == _HOLD_OUT and not _has_validation_set(requested, shipped):
        values |= _choose_validation(recipe, data)
        if len(datasets) > 1:  # Only the first set would choose the best model.
            values |= _LAST_MODEL
    if requested.INPUT.RANDOM_FLIP == "none":
        values |= _choose_flip(recipe, data)

    chosen = resolve([*files, ConfigSource(Origin.PLUGIN, "", values), command_line])
    values |= inapplicable_settings(chosen.cfg)

    summary = f"No config is given, so this run starts from {recipe.config}, for {task.model_name}."
    sources = [*files, ConfigSource(Origin.PLUGIN, recipe.config, values)]
    return sources, weights, [summary, *recipe.reasons]


def _joined(datasets: Sequence[Dataset]) -> Dataset:
    """Returns the sets as one, with masks and a val split only if every set has them."""
    first = datasets[0]
    for dataset in datasets:
        dataset.findings.require_sound()
        if dataset.kind != first.kind:
            raise InputError(f"{first.source} and {dataset.source} hold different kinds of data.")
    records = joined(datasets).records
    if len({dataset.has_masks() for dataset in datasets}) > 1:
        logger.info("Some of the training sets have no masks, so only boxes are learned.")
        records = [record | {"annotations": _without_masks(record)} for record in records]
    has_splits = all("val" in dataset.other_splits for dataset in datasets)
    return replace(first, records=records, other_splits=first.other_splits if has_splits else {})


def _without_masks(record: Record) -> list[Annotation]:
    objects = [item.copy() for item in record["annotations"]]
    for item in objects:
        item.pop("segmentation", None)
    return objects


def _published_model(name: str, data: Dataset) -> Weights | None:
    """Returns None, and says why, unless the model can be downloaded and loaded whole."""
    try:
        weights = read_weights(name, fetch(name))
        cfg = TrainedModel.of_checkpoint(Request(None), weights, RunFolder("")).predictor().cfg
        if wide_norms_for(cfg) and len(data.records) < _FEWEST_TO_CONVERT_ON:
            raise InputError(f"Its conversion to GN needs {_FEWEST_TO_CONVERT_ON} files.")
    except InputError as error:
        logger.warning(f"Starting from ImageNet, since {name} cannot be used. {error}")
        return None
    return weights


def _suits(weights: Weights, data: Dataset) -> bool:
    """Whether this whole model takes the same kind of data."""
    return task_of(saved_settings(weights).cfg).data.kind == data.kind


def _model_of(weights: Weights, recipe: Recipe, data: Dataset, requested: CfgNode) -> Values:
    """Returns the recipe's values with the model of ``weights``, whose BN is frozen or GN."""
    trained = saved_settings(weights)
    if python_config := trained["MODEL.PYTHON_CONFIG"]:
        raise InputError(
            f"{weights.source} was built by a Python config. Give {python_config} too."
        )
    if requested.MODEL.RESNETS.NORM not in BATCH_NORMS:  # Or the user has asked to keep BN.
        norms = wide_norms_for(trained.cfg)
        if recipe.freezes_bn and requested.MODEL.RESNETS.NORM != WIDE_GN:
            norms = dict.fromkeys(norms, "FrozenBN")
        trained = adopt_weights(trained, [Proposal(Rule.ADAPTED, norms)])
    taken = ["MODEL.", "INPUT.FORMAT", "INPUT.VIDEO."]
    of_recipe = list(_OF_THE_RECIPE)
    if any_match(r"^roi_heads\.", weights.tensors):  # Only an R-CNN can gain or lose a head.
        of_recipe += ["MODEL.MASK_ON", "MODEL.KEYPOINT_ON"]
    if not trained["MODEL.KEYPOINT_ON"]:
        of_recipe.append("MODEL.ROI_KEYPOINT_HEAD.")
    recipe.reasons[:] = [f"The architecture and the preprocessing are those of {weights.source}."]
    values = recipe.changes | {"MODEL.WEIGHTS": weights.source}
    matches = match_classes(weights.class_names, data.classes)
    if weights.files is None:
        values |= recipe.from_published
    elif any(index is not None for index in matches):  # An earlier run on this kind of image.
        taken += _IMAGE_SIZES
        recipe.reasons.append("So is the size of the images.")
    for key, value in flatten(trained.cfg).items():
        if key.startswith(tuple(taken)) and not key.startswith(tuple(of_recipe)):
            values[key] = value
    return values


def _hardware(device: str, processes: int) -> Hardware:
    memory = 0
    if device != "cpu":
        memory = torch.cuda.get_device_properties(torch.device(device)).total_memory
    return Hardware(usable_cores(), memory / 2**30, processes, cpu_has_bf16())


def _initial_weights(name: str, default: str) -> Weights | None:
    if not name:
        return None
    try:
        path = fetch(name)
    except InputError as error:
        if name != default:
            raise
        raise InputError(
            f'{error} To train from scratch, which is less accurate, add: --weights ""'
        ) from None
    return read_weights(name, path)


def _backbone_of(weights: Weights) -> Values:
    values = resnet_settings(weights)
    if weights.norm == "GN":
        stem_norm = weights.group_norms.get("stem.conv1.norm", {})
        values["MODEL.GN.NUM_GROUPS"] = stem_norm.get("groups", 32)
    return values


def _count_workers(hardware: Hardware, data: Dataset) -> int:
    if data.in_memory:
        return 0
    if hardware.gpu_memory:
        workers = hardware.cores // hardware.processes - 1
    else:  # A CPU that trains has no core to spare for loading, unless it has many.
        workers = hardware.cores // 4
    return max(min(workers, _MOST_WORKERS), 0)


def _has_validation_set(requested: CfgNode, shipped: CfgNode) -> bool:
    return requested.DATASETS.TEST != shipped.DATASETS.TEST


def _choose_validation(recipe: Recipe, data: Dataset) -> Values:
    if "val" in data.other_splits:
        recipe.reasons.append("The export's own validation split is scored.")
        return {}
    count = len(data.records)
    if not recipe.holds_out or count < task_for(data).data.fewest_to_hold_out(data):
        recipe.reasons.append("Nothing is held out, so the run gets no score. Give --val for one.")
        return {}
    share = round(min(_HOLD_OUT, _MOST_HELD_OUT / count), 5)
    values: Values = {"DATASETS.HOLD_OUT": share}
    if share * count < _FEWEST_TO_CHOOSE_BY:  # They would pick the best model by chance.
        values |= _LAST_MODEL
    return values


def _choose_flip(recipe: Recipe, data: Dataset) -> Values:
    """Turns the flip off, unless the data has no two labels that a mirror could confuse."""
    if len(data.classes) == 1 and len(data.keypoints) <= 1:
        return {}
    if not data.in_memory:
        recipe.reasons.append("Nothing is flipped, since a mirror may turn one label into another.")
    return {"INPUT.RANDOM_FLIP": "none", "TEST.AUG.FLIP": False}
