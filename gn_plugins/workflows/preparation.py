"""Reads and checks all that a new or a resumed run needs. Nothing is written until that passes."""

import logging
import math
import secrets
from dataclasses import replace
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.data.samplers import RepeatFactorTrainingSampler

from ..config import Proposal, Rule, Values
from ..config.lazy import lazy_part
from ..config.schedule import MAX_ITER, at_length, recipe_micro_batch
from ..config.validate import require_effect
from ..data.dataset import Dataset, joined
from ..data.training_files import TrainingFiles, contents_of
from ..engine.batch_statistics import require_even_sync, require_whole_sub_batches
from ..engine.checkpoint import Checkpoint, Pace
from ..engine.devices import log_hardware
from ..engine.distributed import Comm
from ..engine.job import Job
from ..engine.results_folder import (
    move_results_aside,
    require_no_input_among,
    result_files,
)
from ..engine.run_folder import RunFolder
from ..errors import InputError
from ..extensions import AUGMENTATIONS, HOOKS, registered
from ..tasks import task_of
from ..weights.contents import Weights
from ..weights.load import load_weights
from ..weights.settings import propose_conversion, propose_for_training
from .conversion import conversion_for
from .inputs import RunData, open_run_data, read_training_sets, trainable
from .models import (
    adopt_data,
    adopt_weights,
    build_on_cpu,
    require_nothing_frozen,
    require_same_scale,
)
from .request import Request
from .resolve import Settings
from .resume import (
    OTHER_FILES,
    propose_saved,
    require_same_minutes,
    require_same_run,
    same_training_files,
)
from .upgrade import upgrade_files

logger = logging.getLogger(__name__)


def new_job(
    request: Request,
    settings: Settings,
    datasets: list[Dataset],
    weights: Weights | None,
    comm: Comm,
) -> tuple[Settings, Job]:
    """Prepares a new run, whose model does not have ``weights`` yet.

    Args:
        request: The command's flags.
        settings: As ``check_training`` has returned them.
        datasets: What ``read_training_sets`` has returned.
        weights: Those to start from.
        comm: This process's place in the run.
    """
    require_effect(settings.cfg, request.command_line().values)
    if settings["SEED"] < 0:
        settings = settings.changed({"SEED": secrets.randbelow(2**31)})
    settings = settings.changed({"MODEL.LICENCE": weights.licence if weights else ""})
    if settings["MODEL.LICENCE"]:
        logger.info(f"The licence of the weights is {settings['MODEL.LICENCE']}.")

    earlier = weights.files if weights and weights.files else TrainingFiles()
    settings, data = open_run_data(request, settings, datasets, earlier=earlier)
    _log_held_out(data)
    candidates = data.without_validation_files()
    train = trainable(settings.cfg, candidates)
    files = data.files(train)
    files.contents |= contents_of(candidates) | earlier.contents

    # They propose values, and the weights have the last word on how the input is scaled.
    settings = adopt_data(settings, train.classes, train, train, data.validation)
    if weights is not None:
        settings = adopt_weights(settings, propose_conversion(settings.cfg, weights))
        settings = adopt_weights(settings, propose_for_training(settings.cfg, weights))
    return _build_job(request, settings, train, data, files, comm, None)


def load_initial_weights(job: Job, weights: Weights | None) -> None:
    """Loads weights into the job's model. BN is converted to its GN on the training data."""
    if weights is None:
        return
    if convert := conversion_for(job.cfg, weights):
        weights = convert(job.cfg, weights, job.train)
    for line in load_weights(job.model, weights, job.cfg, evaluating=False):
        logger.info(line)


def resumed_job(
    request: Request,
    settings: Settings,
    comm: Comm,
    path: Path,
    checkpoint: Checkpoint,
) -> Job:
    """Prepares the rest of the run whose newest checkpoint, at ``path``, is ``checkpoint``."""
    state = checkpoint.trainer
    assert state is not None and checkpoint.files is not None
    folder = RunFolder(settings["OUTPUT_DIR"])
    if settings["SEED"] < 0:
        settings = settings.changed({"SEED": state.settings["SEED"]})
    # The clock goes on until the user sets a length.
    has_length = request.epochs is not None or MAX_ITER in request.command_line().values
    pace = Pace(**state.pace) if state.pace and not has_length else None
    saved = propose_saved(settings.cfg, state.settings, with_schedule=bool(pace or request.minutes))
    settings = adopt_weights(settings, saved)

    classes = state.settings["MODEL.CLASS_NAMES"]
    files = upgrade_files(checkpoint.files, settings, classes)
    if files is None:
        raise InputError(OTHER_FILES)
    datasets = read_training_sets(settings, classes)
    settings, data = open_run_data(request, settings, datasets, files.held_out)
    train = same_training_files(trainable(settings.cfg, joined(data.training)), data, files, state)
    current = data.files(train)
    files.trained |= current.trained
    files.contents |= current.contents

    # What the run has saved outranks what the data suggests now.
    settings = adopt_data(settings, train.classes, train, train, data.validation).adopt(*saved)
    _, job = _build_job(request, settings, train, data, files, comm, state.settings)
    job = replace(job, state=state, minutes=state.minutes, pace=pace)
    require_same_run(job, state)
    if request.minutes is not None:
        require_same_minutes(job, request.minutes, folder)

    steps = job.cfg.SOLVER.MAX_ITER
    has_steps_left = pace or state.steps_done < steps
    tensors = checkpoint.model
    if has_steps_left and state.last_model is not None:
        tensors = state.last_model
    try:
        job.model.load_state_dict(tensors)
    except RuntimeError as error:  # The settings are the same, so the user's own code has changed.
        raise InputError(
            f"{path} is of another model than the one that is built now. {error!s:.400}"
        ) from None
    done = f"{pace.progress:.0%} of its time" if pace else f"{state.steps_done} of {steps} steps"
    logger.info(f"Resuming from {path}, with {done} done.")
    if path == folder.final and has_steps_left:
        move_results_aside(folder.path)
        kept = folder.reopen(state.steps_done)
        logger.info(f"The run continues, and its final model so far is kept as {kept.name}.")
    return job


def check_training(settings: Settings, comm: Comm) -> Settings:
    """Returns the settings, after the checks of a run that need neither data nor weights."""
    cfg = settings.cfg
    registered(HOOKS, cfg.HOOKS)
    if comm.world_size > cfg.SOLVER.IMS_PER_BATCH:
        raise InputError(
            f"SOLVER.IMS_PER_BATCH {cfg.SOLVER.IMS_PER_BATCH} is too small for "
            f"{comm.world_size} processes."
        )
    results = result_files(RunFolder(cfg.OUTPUT_DIR).path)
    require_no_input_among(results, [*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST])
    log_hardware(cfg, comm.device(cfg.MODEL.DEVICE))
    return settings


def _log_held_out(data: RunData) -> None:
    if count := len(data.held_out):
        total = count + len(data.listed)
        logger.info(f"Holding out {count} of {total} files ({count / total:.0%}) for validation.")


def require_fit(settings: Settings, data: RunData, saved: Values | None) -> None:
    """Refuses data that does not fit the final config. ``saved`` is that of a resumed run."""
    require_same_scale(settings, data.validation, saved)
    for dataset in (*data.validation, *data.training):
        data.task.data.require_fit(settings.cfg, dataset)


def _build_job(
    request: Request,
    settings: Settings,
    train: Dataset,
    data: RunData,
    files: TrainingFiles,
    comm: Comm,
    saved: Values | None,
) -> tuple[Settings, Job]:
    """Builds the model, and decodes the files last. ``saved`` is the config of a resumed run."""
    repeats = repeat_factors(settings.cfg, train)
    if request.epochs is not None:
        steps = math.ceil(request.epochs * sum(repeats) / settings["SOLVER.IMS_PER_BATCH"])
        settings = settings.adopt(Proposal(Rule.ADAPTED, at_length(settings.cfg, steps)))
    require_fit(settings, data, saved)
    cfg = settings.cfg
    model = build_on_cpu(settings, cfg.SEED, request.build)
    if not saved and not cfg.MODEL.WEIGHTS:
        require_nothing_frozen(settings, model)
    micro_batch = _micro_batch(cfg, comm.world_size)
    require_whole_sub_batches(cfg, micro_batch)
    require_even_sync(cfg, model, micro_batch, comm.world_size)
    augmentations = [build(cfg) for build in registered(AUGMENTATIONS, cfg.INPUT.AUGMENTATIONS)]
    data.check_files()
    files.mark(data.validation)
    return settings, Job(
        cfg,
        model,
        train,
        data.validation,
        repeats,
        micro_batch,
        files,
        extra_augmentations=[*augmentations, *request.augmentations],
        augmentations=lazy_part(settings.lazy, "dataloader.train.mapper.augmentations"),
        lr_multiplier=lazy_part(settings.lazy, "lr_multiplier"),
    )


def repeat_factors(cfg: CfgNode, train: Dataset) -> list[float]:
    """Returns how often each record is drawn in an epoch, on average."""
    if cfg.DATALOADER.SAMPLER_TRAIN != "RepeatFactorTrainingSampler":
        return [1.0] * len(train.records)
    records = [
        {"annotations": [{"category_id": label} for label in labels]}
        for labels in map(task_of(cfg).data.labels_of, train.records)
    ]
    factors = RepeatFactorTrainingSampler.repeat_factors_from_category_frequency(
        records, cfg.DATALOADER.REPEAT_THRESHOLD
    )
    if not cfg.DATALOADER.get("REPEAT_SQRT", True):  # detectron2 has this key since 0.6.
        factors **= 2
    return factors.tolist()


def _micro_batch(cfg: CfgNode, processes: int) -> int:
    batch = cfg.SOLVER.IMS_PER_BATCH
    micro_batch = min(recipe_micro_batch(cfg), batch)
    if math.ceil(batch / micro_batch) < processes:
        micro_batch = batch // processes
        logger.info(
            f"SOLVER.MICRO_BATCH is lowered to {micro_batch}, so that every process has work."
        )
    return micro_batch
