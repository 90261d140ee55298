"""Chooses the config for a run that is given none, from its data and the machine."""

import logging
import math
import os

import torch

from ..config import Changes, Settings, load_settings
from ..config.schedule import at_length
from ..data.dataset import Dataset
from ..data.sources import other_splits, read_dataset
from ..engine.devices import choose_device
from ..errors import InputError
from ..tasks import task_for
from ..tasks.recipe import Hardware, Recipe
from ..weights.fetch import fetch
from ..weights.read import read_weights
from ..weights.settings import is_2d_resnet, resnet_settings
from .request import Request

logger = logging.getLogger(__name__)

_HOLD_OUT, _MOST_HELD_OUT, _FEWEST_TO_HOLD_OUT = 0.1, 2000, 10
_FEWEST_TO_CHOOSE_BY = 10
_FROM_SCRATCH = {
    "MODEL.WEIGHTS": "",
    "MODEL.BACKBONE.FREEZE_AT": 0,
    "SOLVER.BACKBONE_LR_FACTOR": 1.0,
}
_LONGER_FROM_SCRATCH = 3


def choose_config(request: Request, processes: int) -> tuple[str, Changes]:
    """A shipped config and the changes to it. The user's own settings go on top of both."""
    if request.train is None:
        raise InputError("Give --train DATA, a config, or both.")
    data = read_dataset(request.train, request.root or "")
    data.findings.require_sound()
    task = task_for(data)
    task.require_labels(data)
    typed = load_settings(task.default_config, request.options)
    hardware = _hardware(choose_device(typed, training=True), processes)
    recipe = task.recipe(data, hardware)
    settings = load_settings(recipe.config)
    given = (
        typed["MODEL.WEIGHTS"]
        if request.weights is None and typed.typed("MODEL.WEIGHTS")
        else request.weights
    )
    changes = recipe.changes | _weights(recipe, settings["MODEL.WEIGHTS"], given)
    if recipe.samples:
        samples = recipe.samples * (
            _LONGER_FROM_SCRATCH if changes.get("MODEL.WEIGHTS") == "" else 1
        )
        changes |= at_length(settings.cfg, math.ceil(samples / settings["SOLVER.IMS_PER_BATCH"]))
    changes |= _validation(request, typed, recipe, data) | _use_of(hardware, data)
    if not typed.typed("INPUT.RANDOM_FLIP"):
        changes |= _flip(recipe, data)
    logger.info(
        f"No config is given, so this run starts from {recipe.config}, for {task.model_name}."
    )
    for reason in recipe.reasons:
        logger.info(f"  {reason}")
    return recipe.config, changes


def _hardware(device: str, processes: int) -> Hardware:
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    memory = (
        0
        if device == "cpu"
        else torch.cuda.get_device_properties(torch.device(device)).total_memory
    )
    return Hardware(cores, memory / 2**30, processes)


def _use_of(hardware: Hardware, data: Dataset) -> Changes:
    # A CPU that trains has no core to spare for loading, unless it has many.
    workers = (
        min(hardware.cores // hardware.processes - 1, 8)
        if hardware.gpu_memory
        else hardware.cores // 4
    )
    return {"DATALOADER.NUM_WORKERS": 0 if data.in_memory else max(min(workers, 8), 0)}


def _flip(recipe: Recipe, data: Dataset) -> Changes:
    """Turns the flip off unless the data has no two labels that a mirror could confuse."""
    if len(data.classes) == 1 and len(data.keypoints) <= 1:
        return {}
    if not data.in_memory:
        recipe.reasons.append("Nothing is flipped, since a mirror may turn one label into another.")
    return {"INPUT.RANDOM_FLIP": "none", "TEST.AUG.FLIP": False}


def _weights(recipe: Recipe, own: str, given: str | None) -> Changes:
    if given:
        weights = read_weights(given)
        if not own or not is_2d_resnet(weights):
            return {}
        groups = weights.group_norms.get("stem.conv1.norm", {}).get("groups", 32)
        return resnet_settings(weights) | (
            {"MODEL.GN.NUM_GROUPS": groups} if weights.norm == "GN" else {}
        )
    if not own:
        return {}
    if given is None:
        try:
            fetch(own)
            return {}
        except InputError as error:
            logger.warning(
                f"Training from scratch, which is less accurate, as the download failed. {error}"
            )
    return _FROM_SCRATCH | recipe.from_scratch


def _validation(request: Request, typed: Settings, recipe: Recipe, data: Dataset) -> Changes:
    if request.val is not None or typed.typed("DATASETS.TEST") or typed.typed("DATASETS.HOLD_OUT"):
        return {}
    if "val" in other_splits(data.source, request.root or ""):
        recipe.reasons.append("The export's own validation split is scored.")
        return {}
    if not recipe.holds_out or len(data.records) < max(
        _FEWEST_TO_HOLD_OUT, 2 * len(data.classes) * (data.kind != "coco")
    ):
        recipe.reasons.append("Nothing is held out, so the run gets no score. Give --val for one.")
        return {}
    share = round(min(_HOLD_OUT, _MOST_HELD_OUT / len(data.records)), 5)
    recipe.reasons.append(f"About {100 * share:.3g}% of the data is held out for validation.")
    # A handful of files would pick the best model by chance.
    few = (
        {"TEST.KEEP_BEST": False, "TEST.EVAL_PERIOD": 0}
        if share * len(data.records) < _FEWEST_TO_CHOOSE_BY
        else {}
    )
    return {"DATASETS.HOLD_OUT": share} | few
