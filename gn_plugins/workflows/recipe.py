"""Chooses the recipe for a run that is given no config, from its data and the machine."""

import logging
import math

import torch
from detectron2.config import CfgNode

from ..config import ConfigSource, Origin, Values, read_config
from ..config.schedule import at_length
from ..data.dataset import Dataset
from ..engine.devices import usable_cores
from ..errors import InputError
from ..tasks import task_for
from ..tasks.recipe import Hardware, Recipe
from ..weights.contents import Weights
from ..weights.fetch import fetch
from ..weights.settings import is_2d_resnet, resnet_settings
from .inputs import read_weights
from .request import with_device
from .resolve import resolve

logger = logging.getLogger(__name__)

_HOLD_OUT = 0.1
_MOST_HELD_OUT = 2000
_FEWEST_TO_CHOOSE_BY = 10
_MOST_WORKERS = 8
_LONGER_FROM_SCRATCH = 3
_FROM_SCRATCH = {
    "MODEL.WEIGHTS": "",
    "MODEL.BACKBONE.FREEZE_AT": 0,
    "SOLVER.BACKBONE_LR_FACTOR": 1.0,
}


def choose_recipe(
    command_line: ConfigSource, data: Dataset, processes: int
) -> tuple[list[ConfigSource], Weights | None]:
    """Chooses a shipped config and the changes to it, and reads the weights to start from.

    Args:
        command_line: The user's own settings.
        data: The training data.
        processes: The number of processes that will train.

    Returns:
        The sources that go before ``command_line``, and the weights if there are any.
    """
    data.findings.require_sound()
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

    weights = _initial_weights(requested.MODEL.WEIGHTS, shipped.MODEL.WEIGHTS)
    values = dict(recipe.changes)
    samples = recipe.samples
    if shipped.MODEL.WEIGHTS and weights is None:
        values |= _FROM_SCRATCH | recipe.from_scratch
        samples *= _LONGER_FROM_SCRATCH
    elif shipped.MODEL.WEIGHTS and weights is not None and is_2d_resnet(weights):
        values |= _backbone_of(weights)
    if samples:
        values |= at_length(shipped, math.ceil(samples / shipped.SOLVER.IMS_PER_BATCH))
    values["DATALOADER.NUM_WORKERS"] = _count_workers(hardware, data)
    if requested.DATASETS.HOLD_OUT == _HOLD_OUT and not _has_validation_set(requested, shipped):
        values |= _choose_validation(recipe, data)
    if requested.INPUT.RANDOM_FLIP == "none":
        values |= _choose_flip(recipe, data)

    logger.info(
        f"No config is given, so this run starts from {recipe.config}, for {task.model_name}."
    )
    for reason in recipe.reasons:
        logger.info(f"  {reason}")
    return [*files, ConfigSource(Origin.PLUGIN, recipe.config, values)], weights


def _hardware(device: str, processes: int) -> Hardware:
    memory = 0
    if device != "cpu":
        memory = torch.cuda.get_device_properties(torch.device(device)).total_memory
    return Hardware(usable_cores(), memory / 2**30, processes)


def _initial_weights(name: str, default: str) -> Weights | None:
    """Returns None to train from scratch, as it does if the default cannot be downloaded."""
    if not name:
        return None
    try:
        path = fetch(name)
    except InputError as error:
        if name != default:
            raise
        logger.warning(
            f"Training from scratch, which is less accurate, as the download failed. {error}"
        )
        return None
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
    recipe.reasons.append(f"About {100 * share:.3g}% of the data is held out for validation.")
    values: Values = {"DATASETS.HOLD_OUT": share}
    if share * count < _FEWEST_TO_CHOOSE_BY:  # They would pick the best model by chance.
        values |= {"TEST.KEEP_BEST": False, "TEST.EVAL_PERIOD": 0}
    return values


def _choose_flip(recipe: Recipe, data: Dataset) -> Values:
    """Turns the flip off, unless the data has no two labels that a mirror could confuse."""
    if len(data.classes) == 1 and len(data.keypoints) <= 1:
        return {}
    if not data.in_memory:
        recipe.reasons.append("Nothing is flipped, since a mirror may turn one label into another.")
    return {"INPUT.RANDOM_FLIP": "none", "TEST.AUG.FLIP": False}
