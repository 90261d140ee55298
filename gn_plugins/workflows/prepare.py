"""Everything that is settled and checked before the first step of a run."""

import logging
import math
import secrets
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.data.samplers import RepeatFactorTrainingSampler
from torch import nn

from ..config import Changes, Settings
from ..config.lazy import lazy_part
from ..config.run_config import dump_run_config
from ..config.schedule import recipe_micro_batch
from ..data.dataset import Dataset
from ..data.loaders import seeded_everywhere
from ..engine.job import Job
from ..engine.results_folder import move_results_aside, require_no_input_among, result_files
from ..engine.run_folder import RunFolder
from ..errors import InputError
from ..extensions import AUGMENTATIONS, HOOKS, registered
from ..files import replacing
from ..tasks import task_of
from ..weights.fetch import fetch
from ..weights.load import load_weights
from ..weights.read import Weights, read_weights
from ..weights.settings import needs_conversion
from .datasets import RunData, check_files, join, open_run_data, trainable
from .models import build_on_cpu, require_nothing_frozen
from .request import Request
from .resolve import resolve
from .resume import require_same_minutes, require_same_run, settled_before
from .starting_weights import converted_backbone
from .timing import announce, fitted_length, measure_pace
from .training_files import (
    OTHER_DATA,
    TrainingFiles,
    as_before,
    contents_of,
    without_validation_files,
)

logger = logging.getLogger(__name__)

_SCHEDULE = ("SOLVER.MAX_ITER", "SOLVER.STEPS", "SOLVER.WARMUP_ITERS", "TEST.EVAL_PERIOD")


def prepare_job(settings: Settings, request: Request, folder: RunFolder, processes: int) -> Job:
    """Check the data and the weights, build the model, and only then write to the run's folder."""
    cfg, task = settings.cfg, task_of(settings.cfg)
    registered(HOOKS, cfg.HOOKS)
    augmentations = registered(AUGMENTATIONS, cfg.INPUT.AUGMENTATIONS)
    micro_batch = _micro_batch(cfg, processes)
    path, checkpoint = folder.newest_whole_checkpoint() or (None, {})
    state, before = checkpoint.get("trainer"), TrainingFiles.of(checkpoint.get("files"))
    settled: Changes = {"SEED": cfg.SEED if cfg.SEED >= 0 else secrets.randbelow(2**31)}
    settled |= settled_before(settings, state["settings"]) if state else {}
    if request.minutes is not None:
        if request.epochs is not None or settings.typed("SOLVER.MAX_ITER"):
            raise InputError("Give only one of --minutes, --epochs and SOLVER.MAX_ITER.")
        settled |= (
            {key: state["settings"][key] for key in _SCHEDULE if not settings.typed(key)}
            if state
            else {}
        )

    if cfg.MODEL.WEIGHTS and state is None:
        fetch(cfg.MODEL.WEIGHTS)
    began = time.monotonic()  # --minutes leaves the download out.
    data = open_run_data(settings, settled["SEED"], before.held_out if before else None)
    require_no_input_among(result_files(folder.path), [*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST])
    weights = read_weights(cfg.MODEL.WEIGHTS) if cfg.MODEL.WEIGHTS and state is None else None
    listed = {record["key"] for dataset in data.training for record in dataset.records}
    # Decoding is slow, so it waits for every other check unless it can change what is trained on.
    datasets = [*data.training, *data.validation]
    checks_first = cfg.DATALOADER.SKIP_BAD or any(dataset.skipped for dataset in datasets)
    for dataset in datasets if checks_first else ():
        check_files(task, dataset, cfg.DATALOADER.SKIP_BAD)
    train, files = _training_set(cfg, data, listed, state, before)
    repeats = _repeats(cfg, train)

    converts = weights is not None and needs_conversion(settings, weights)
    samples = None if request.epochs is None else request.epochs * sum(repeats)
    settings = resolve(
        settings,
        train.classes,
        training=train,
        tested=data.validation,
        weights=weights,
        settled=settled,
        samples=samples,
    )
    cfg = settings.cfg
    for dataset in data.training:
        task.require_fit(cfg, dataset)
    if weights is not None and converts:
        for dataset in () if checks_first else datasets:
            check_files(task, dataset, skip_bad=False)
        checks_first, weights = True, converted_backbone(settings, weights, train)
    model = _initial_model(settings, weights, resumes=state is not None)
    _require_even_sync(model, cfg.SOLVER.IMS_PER_BATCH, micro_batch, processes)
    for dataset in () if checks_first else datasets:
        check_files(task, dataset, skip_bad=False)
    if weights is not None and (inherited := TrainingFiles.of(weights.files)):
        files.contents = {*files.contents, *inherited.contents}
    files.mark_seen(data.validation)

    job = Job(
        cfg,
        model,
        train,
        data.validation,
        repeats,
        micro_batch,
        files.state(),
        state,
        extra_augmentations=[*(build(cfg) for build in augmentations), *request.augmentations],
        augmentations=lazy_part(settings.lazy, "dataloader.train.mapper.augmentations"),
        lr_multiplier=lazy_part(settings.lazy, "lr_multiplier"),
        minutes=(state or {}).get("minutes", request.minutes),
    )
    if state is not None:
        require_same_run(job, state)
        if request.minutes is not None:
            require_same_minutes(job, request.minutes, folder)
        goes_on = state["steps_done"] < cfg.SOLVER.MAX_ITER
        _restore(
            model,
            state["last_model"] if goes_on and "last_model" in state else checkpoint["model"],
            path,
        )
        _reopen(cfg, folder, path, state)
    elif request.config is None or request.minutes is not None:
        pace = measure_pace(settings, job, processes)
        if request.minutes is not None:
            settings = settings.changed(
                fitted_length(settings, pace, began + 60 * request.minutes - time.monotonic())
            )
        announce(settings, pace)
        job.cfg = cfg = settings.cfg
        logger.info(
            f"The settings are in {folder.config}. To change them, edit a copy and give it to train."
        )
    with replacing(folder.config) as file:
        file.write(dump_run_config(cfg, folder.final).encode())
    return job


def _training_set(
    cfg: CfgNode,
    data: RunData,
    listed: set[int],
    state: Mapping[str, Any] | None,
    before: TrainingFiles | None,
) -> tuple[Dataset, TrainingFiles]:
    joined = join(data.training)
    if state is None:
        joined = without_validation_files(task_of(cfg), joined, data.validation)
    train = trainable(cfg, joined)
    if before is not None:
        train = as_before(train, listed, before, cfg.DATALOADER.SKIP_BAD)
        return train, replace(before, contents={*before.contents, *contents_of(train)})
    # Up to 0.2.0, a checkpoint knew its files only by their fingerprint.
    if state is not None and train.fingerprint() != state["data"]:
        raise InputError(OTHER_DATA)
    trained = [record["key"] for record in train.records]
    left_out = sorted(listed.difference(trained))
    return train, TrainingFiles(trained, left_out, data.held_out, contents_of(joined))


def _reopen(cfg: CfgNode, folder: RunFolder, path: Path | None, state: dict[str, Any]) -> None:
    done = state["steps_done"]
    logger.info(f"Resuming from {path}, with {done} of {cfg.SOLVER.MAX_ITER} steps done.")
    if path == folder.final and done < cfg.SOLVER.MAX_ITER:
        move_results_aside(folder.path)
        logger.info(
            f"The run continues, and its final model so far is kept as {folder.reopen(done).name}."
        )


def _initial_model(settings: Settings, weights: Weights | None, resumes: bool) -> nn.Module:
    with seeded_everywhere(settings["SEED"]):
        model = build_on_cpu(settings)
    if weights is not None:
        for line in load_weights(model, weights, settings.cfg, evaluating=False):
            logger.info(line)
    elif not resumes:
        require_nothing_frozen(settings, model)
    return model


def _restore(model: nn.Module, tensors: Mapping[str, Any], path: Path | None) -> None:
    try:
        model.load_state_dict(tensors)
    except RuntimeError as error:  # The settings are the same, so the user's own code has changed.
        raise InputError(
            f"{path} is of another model than the one that is built now. {error!s:.400}"
        ) from None


def _repeats(cfg: CfgNode, train: Dataset) -> list[float]:
    if cfg.DATALOADER.SAMPLER_TRAIN == "TrainingSampler":
        return [1.0] * len(train.records)
    labels = map(task_of(cfg).labels_of, train.records)
    labelled = [{"annotations": [{"category_id": label} for label in own]} for own in labels]
    factors = RepeatFactorTrainingSampler.repeat_factors_from_category_frequency(
        labelled, cfg.DATALOADER.REPEAT_THRESHOLD
    )
    # detectron2 has this key since 0.6.
    return (factors if cfg.DATALOADER.get("REPEAT_SQRT", True) else factors**2).tolist()


def _micro_batch(cfg: CfgNode, processes: int) -> int:
    batch = cfg.SOLVER.IMS_PER_BATCH
    if batch < processes:
        raise InputError(f"SOLVER.IMS_PER_BATCH {batch} is too small for {processes} processes.")
    micro_batch = min(recipe_micro_batch(cfg), batch)
    if math.ceil(batch / micro_batch) < processes:
        micro_batch = batch // processes
        logger.info(
            f"SOLVER.MICRO_BATCH is lowered to {micro_batch}, so that every process has work."
        )
    return micro_batch


def _require_even_sync(model: nn.Module, batch: int, micro_batch: int, processes: int) -> None:
    synchronised = any("SyncBatchNorm" in type(module).__name__ for module in model.modules())
    if synchronised and processes > 1 and batch % (micro_batch * processes):
        raise InputError(
            f"SyncBN needs SOLVER.IMS_PER_BATCH to be a multiple of {micro_batch * processes}."
        )
