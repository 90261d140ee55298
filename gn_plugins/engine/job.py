"""Everything that is settled and checked before the first step of a run."""

import logging
import math
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.data.samplers import RepeatFactorTrainingSampler
from torch import nn

from ..config.load import COMMAND_LINE
from ..config.run_config import dump_run_config
from ..config.schedule import recipe_micro_batch, set_length
from ..data.dataset import Dataset
from ..data.digests import content_digests
from ..data.loaders import seed_everything
from ..errors import InputError
from ..files import replacing
from ..weights.load import load_weights
from ..weights.read import Weights, read_weights
from ..weights.settings import adopt_settings
from .data_settings import follow_crowding, follow_sides, follow_values, warn_of_other_values
from .datasets import RunData, check_files, for_training, join, open_run_data
from .models import build_on_cpu, require_nothing_frozen
from .results_folder import move_results_aside, require_no_input_among, result_files
from .resume import keep_settled, require_same_run
from .run_folder import RunFolder
from .training_files import OTHER_DATA, TrainingFiles, as_before, without_validation_files

logger = logging.getLogger(__name__)


@dataclass
class Job:
    cfg: CfgNode
    model: nn.Module
    train: Dataset
    validation: list[Dataset]
    files: TrainingFiles
    repeats: list[float]
    micro_batch: int
    # The trainer's state from a checkpoint; None for a new run.
    state: dict[str, Any] | None


def prepare_job(
    cfg: CfgNode, explicit: Mapping[str, str], folder: RunFolder, epochs: float | None, processes: int
) -> Job:
    """Check the data and the weights, build the model, and only then write to the run's folder."""
    path, checkpoint = folder.newest_whole_checkpoint() or (None, None)
    if checkpoint is not None:
        keep_settled(cfg, explicit, checkpoint["trainer"]["settings"])
    elif not cfg.MODEL.WEIGHTS:
        require_nothing_frozen(cfg)
    if cfg.SEED < 0:
        cfg.SEED = secrets.randbelow(2**31)
    micro_batch = _micro_batch(cfg, processes)
    before = None if checkpoint is None else TrainingFiles.of(checkpoint.get("files"))
    state = None if checkpoint is None else checkpoint["trainer"]

    # The weights come between the data's quick checks and its slow ones.
    data = open_run_data(cfg, explicit, before.held_out if before else None)
    require_no_input_among(result_files(folder.path), [*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST])
    follow_sides(cfg, explicit)
    follow_crowding(cfg, explicit, data.training, data.validation)
    weights = read_weights(cfg.MODEL.WEIGHTS) if cfg.MODEL.WEIGHTS and state is None else None
    model = _initial_model(cfg, explicit, weights) if state is None else build_on_cpu(cfg)
    _require_even_sync(model, cfg.SOLVER.IMS_PER_BATCH, micro_batch, processes)
    train, files = _training_set(cfg, data, state, before)
    if weights is not None and (inherited := TrainingFiles.of(weights.files)):
        files.contents = {*files.contents, *inherited.contents}
    files.mark_seen(data.validation)
    if state is None:
        follow_values(cfg, train)
    for dataset in data.validation:
        warn_of_other_values(cfg, dataset)
    repeats = _repeats(cfg, train)
    if epochs is not None:
        _set_epochs(cfg, explicit, epochs * sum(repeats))

    if checkpoint is not None:
        require_same_run(cfg, checkpoint["trainer"])
        model.load_state_dict(checkpoint["model"])
        _reopen(cfg, folder, path, checkpoint["trainer"])
    with replacing(folder.config) as file:
        file.write(dump_run_config(cfg, folder.final).encode())
    return Job(cfg, model, train, data.validation, files, repeats, micro_batch, state)


def _training_set(
    cfg: CfgNode, data: RunData, state: Mapping[str, Any] | None, before: TrainingFiles | None
) -> tuple[Dataset, TrainingFiles]:
    listed = {record["key"] for dataset in data.training for record in dataset.records}
    for dataset in (*data.training, *data.validation):
        check_files(dataset, cfg.DATALOADER.SKIP_BAD)
    joined = join(data.training)
    if state is None:
        joined = without_validation_files(joined, data.validation)
    train = for_training(cfg, joined)
    if before is not None:
        train = as_before(train, listed, before, cfg.DATALOADER.SKIP_BAD)
        return train, replace(before, contents={*before.contents, *content_digests(train.records)})
    # Up to 0.2.0, a checkpoint knew its files only by their fingerprint.
    if state is not None and train.fingerprint() != state["data"]:
        raise InputError(OTHER_DATA)
    trained = [record["key"] for record in train.records]
    left_out = sorted(listed.difference(trained))
    return train, TrainingFiles(trained, left_out, data.held_out, set(content_digests(joined.records)))


def _reopen(cfg: CfgNode, folder: RunFolder, path: Path | None, state: dict[str, Any]) -> None:
    done = state["steps_done"]
    logger.info(f"Resuming from {path}, with {done} of {cfg.SOLVER.MAX_ITER} steps done.")
    if path == folder.final and done < cfg.SOLVER.MAX_ITER:
        move_results_aside(folder.path)
        logger.info(f"The run goes on, and its final model so far is kept as {folder.reopen(done).name}.")


def _initial_model(cfg: CfgNode, explicit: Mapping[str, str], weights: Weights | None) -> nn.Module:
    lines = [] if weights is None else adopt_settings(cfg, weights, explicit, evaluating=False)
    seed_everything(cfg.SEED)
    model = build_on_cpu(cfg)
    if weights is not None:
        lines += load_weights(model, weights, cfg, evaluating=False)
    for line in lines:
        logger.info(line)
    return model


def _repeats(cfg: CfgNode, train: Dataset) -> list[float]:
    if cfg.DATALOADER.SAMPLER_TRAIN == "TrainingSampler":
        return [1.0] * len(train.records)
    labelled = [
        {"annotations": r.get("annotations", [{"category_id": r.get("label")}])} for r in train.records
    ]
    factors = RepeatFactorTrainingSampler.repeat_factors_from_category_frequency(
        labelled, cfg.DATALOADER.REPEAT_THRESHOLD
    )
    # detectron2 has this key since 0.6.
    return (factors if cfg.DATALOADER.get("REPEAT_SQRT", True) else factors**2).tolist()


def _set_epochs(cfg: CfgNode, explicit: Mapping[str, str], samples: float) -> None:
    given = [key for key, source in explicit.items() if source == COMMAND_LINE]
    if "SOLVER.MAX_ITER" in given:
        raise InputError("Give --epochs or SOLVER.MAX_ITER, not both.")
    if not 0 < samples < math.inf:
        raise InputError("--epochs must be above 0.")
    set_length(cfg, math.ceil(samples / cfg.SOLVER.IMS_PER_BATCH), keep=given)


def _micro_batch(cfg: CfgNode, processes: int) -> int:
    batch = cfg.SOLVER.IMS_PER_BATCH
    if batch < processes:
        raise InputError(f"SOLVER.IMS_PER_BATCH {batch} is too small for {processes} processes.")
    micro_batch = min(recipe_micro_batch(cfg), batch)
    if math.ceil(batch / micro_batch) < processes:
        micro_batch = batch // processes
        logger.info(f"SOLVER.MICRO_BATCH is lowered to {micro_batch}, so that every process has work.")
    return micro_batch


def _require_even_sync(model: nn.Module, batch: int, micro_batch: int, processes: int) -> None:
    synchronised = any("SyncBatchNorm" in type(module).__name__ for module in model.modules())
    if synchronised and processes > 1 and batch % (micro_batch * processes):
        raise InputError(f"SyncBN needs SOLVER.IMS_PER_BATCH to be a multiple of {micro_batch * processes}.")
