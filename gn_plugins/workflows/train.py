"""A whole training run, from a request to its results."""

import logging
import math
import secrets
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.data.samplers import RepeatFactorTrainingSampler
from torch import nn

from ..config import ConfigSource, Origin, Proposal, Rule, Values
from ..config.lazy import lazy_part
from ..config.schedule import MAX_ITER, at_length, recipe_micro_batch
from ..config.validate import require_effect
from ..data.dataset import Dataset, joined
from ..data.training_files import TrainingFiles, contents_of, version_of
from ..engine.batch_statistics import require_even_sync, require_whole_sub_batches
from ..engine.checkpoint import Checkpoint, Pace
from ..engine.devices import keep_freed_memory, log_hardware
from ..engine.distributed import Comm
from ..engine.inference import Evaluation, write_results
from ..engine.job import Job
from ..engine.results_folder import (
    describe_data,
    describe_file,
    holds_other_results,
    move_results_aside,
    require_no_input_among,
    result_files,
)
from ..engine.run_folder import RunFolder
from ..engine.trainer import Trainer
from ..errors import InputError, capped
from ..extensions import AUGMENTATIONS, HOOKS, import_parts, registered
from ..tasks import task_of
from ..weights.contents import Weights
from ..weights.load import load_weights
from ..weights.settings import propose_conversion, propose_for_training
from .conversion import conversion_for
from .inputs import RunData, open_run_data, read_training_sets, read_weights, trainable
from .models import (
    adopt_data,
    adopt_weights,
    build_on_cpu,
    require_nothing_frozen,
    require_same_scale,
)
from .recipe import choose_recipe
from .request import Request, configure
from .resolve import Settings, resolve
from .resume import propose_saved, require_same_minutes, require_same_run, same_training_files
from .timing import announce, fit_length, measure_pace, require_time, space_validations

logger = logging.getLogger(__name__)

# These have passed before a request is made, and count towards --minutes.
_SECONDS_TO_IMPORT = 3


def train(request: Request, comm: Comm) -> list[Evaluation]:
    """Trains and evaluates a model. Every process of the run calls this.

    Returns:
        The final evaluation of each validation set.
    """
    import_parts(request.imports)
    keep_freed_memory()
    with ExitStack() as claims:
        job = comm.run_on_main(lambda: prepare_job(request, comm, claims))
        cfg = job.cfg
        logger.info(
            f"Training on {len(job.train.records)} files of {len(job.train.classes)} classes "
            f"({capped(job.train.classes)}): {cfg.SOLVER.MAX_ITER} steps, "
            f"batch size {cfg.SOLVER.IMS_PER_BATCH}, learning rate {cfg.SOLVER.BASE_LR:g}, "
            f"micro-batch {job.micro_batch} on {comm.world_size} x {cfg.MODEL.DEVICE}."
        )
        folder = RunFolder(cfg.OUTPUT_DIR)
        hooks = [build(cfg) for build in registered(HOOKS, cfg.HOOKS)]
        trainer = Trainer(job, folder, comm, [*hooks, *request.hooks])
        trainer.run()
        logger.info(f"Saved {folder.final}")
        evaluations = trainer.validation.evaluate_final_model()
        if evaluations and comm.is_main_process:
            weights = describe_file(folder.final)
            origins = [{"data": describe_data(data), "weights": weights} for data in job.validation]
            if holds_other_results(folder.path, origins):
                move_results_aside(folder.path)
            write_results(cfg, evaluations, origins, folder.path)
        return evaluations


def prepare_job(request: Request, comm: Comm, claims: ExitStack) -> Job:
    """Claims the run's folder until ``claims`` is closed, and starts or resumes the run in it."""
    own_config = RunFolder(request.out or "output").config
    if request.config is None and request.resume and own_config.is_file():
        request = replace(request, config=str(own_config))  # The recipe is chosen only once.
    sources = training_sources(request)
    folder = RunFolder(resolve(sources)["OUTPUT_DIR"])
    claims.enter_context(folder.claimed(request.resume))
    newest = folder.newest_whole_checkpoint()
    if newest is None:
        job = start_run(request, sources, folder, comm)
    else:
        job = resume_run(request, sources, folder, comm, *newest)
    folder.save_config(job.cfg)
    return job


def start_run(request: Request, sources: list[ConfigSource], folder: RunFolder, comm: Comm) -> Job:
    """Prepares a new run. Nothing but the log is written until every check has passed."""
    # The config, the data and the weights are each read once.
    if request.config is None:
        datasets = read_training_sets(resolve(sources))
        seconds_used = time.monotonic() - request.began
        recipe, weights, reasons = choose_recipe(
            sources[-1], datasets, comm.world_size, request.minutes
        )
        logger.info("\n  ".join(reasons))
        settings = _configure([*recipe, *sources], folder, comm)
    else:
        settings = _configure(sources, folder, comm)
        datasets = read_training_sets(settings)
        seconds_used = time.monotonic() - request.began
        weights = read_weights(settings["MODEL.WEIGHTS"]) if settings["MODEL.WEIGHTS"] else None
    require_effect(settings.cfg, sources[-1].values)
    began = time.monotonic() - seconds_used  # --minutes leaves the download out.
    if settings["SEED"] < 0:
        settings = settings.changed({"SEED": secrets.randbelow(2**31)})
    settings = settings.changed({"MODEL.LICENCE": weights.licence if weights else ""})
    if settings["MODEL.LICENCE"]:
        logger.info(f"The licence of the weights is {settings['MODEL.LICENCE']}.")

    earlier = None if weights is None else weights.files
    settings, data = open_run_data(request, settings, datasets, earlier=earlier)
    _log_held_out(data)
    candidates = data.without_validation_files()
    train = trainable(settings.cfg, candidates)
    files = _training_files(data, train)
    files.contents = contents_of(candidates)
    if earlier is not None:
        files.contents |= earlier.contents

    is_timed = request.config is None or request.minutes is not None
    # They propose values, and the weights have the last word on how the input is scaled.
    settings = adopt_data(settings, train.classes, train, train, data.validation)
    if weights is not None:
        settings = adopt_weights(settings, propose_conversion(settings.cfg, weights, is_timed))
        settings = adopt_weights(settings, propose_for_training(settings.cfg, weights))
    settings = _with_epochs(settings, request.epochs, train)
    require_fit(settings, data, None)

    model = build_on_cpu(settings, settings["SEED"])
    convert = conversion_for(settings.cfg, weights) if weights else None
    if weights is None:
        require_nothing_frozen(settings, model)
    elif convert is None:
        _load(model, weights, settings.cfg)
    job = _build_job(request, settings, model, train, data, files, comm)
    # Before the conversion, which is the longest work, so that too little time is refused first.
    pace = measure_pace(settings, job, comm.world_size) if is_timed else None
    if pace and request.minutes is not None:
        deadline = began + 60 * request.minutes - _SECONDS_TO_IMPORT
        require_time(pace, deadline, request.minutes)
    if weights and convert:
        _load(model, convert(settings.cfg, weights, train), settings.cfg)

    if pace:
        if request.minutes is not None:
            settings = fit_length(settings, pace, deadline)
            job.pace = pace
        settings = space_validations(settings, pace)
        announce(settings.cfg, pace)
        logger.info(
            f"The settings are in {folder.config}. "
            "To change them, edit a copy and give it to train."
        )
    return replace(job, cfg=settings.cfg, minutes=request.minutes)


def resume_run(
    request: Request,
    sources: list[ConfigSource],
    folder: RunFolder,
    comm: Comm,
    path: Path,
    checkpoint: Checkpoint,
) -> Job:
    """Prepares the rest of the run whose newest checkpoint, at ``path``, is ``checkpoint``."""
    state = checkpoint.trainer
    assert state is not None and checkpoint.files is not None
    settings = _configure(sources, folder, comm)
    if settings["SEED"] < 0:
        settings = settings.changed({"SEED": state.settings["SEED"]})
    # The clock goes on until the user sets a length.
    has_length = request.epochs is not None or MAX_ITER in sources[-1].values
    pace = Pace(**state.pace) if state.pace and not has_length else None
    saved = propose_saved(settings.cfg, state.settings, with_schedule=bool(pace or request.minutes))
    settings = adopt_weights(settings, saved)

    datasets = read_training_sets(settings, state.settings["MODEL.CLASS_NAMES"])
    settings, data = open_run_data(request, settings, datasets, checkpoint.files.held_out)
    train = same_training_files(trainable(settings.cfg, joined(data.training)), data, checkpoint)
    files = checkpoint.files
    if files.fingerprint is not None:
        files = _training_files(data, train)
    files.trained |= _versions(train)
    files.contents |= contents_of(train)

    # What the run has saved outranks what the data suggests now.
    settings = adopt_data(settings, train.classes, train, train, data.validation).adopt(*saved)
    settings = _with_epochs(settings, request.epochs, train)
    require_fit(settings, data, state.settings)

    model = build_on_cpu(settings, settings["SEED"])
    job = _build_job(request, settings, model, train, data, files, comm)
    job = replace(job, state=state, minutes=state.minutes, pace=pace)
    require_same_run(job, state)
    if request.minutes is not None:
        require_same_minutes(job, request.minutes, folder)

    steps = settings[MAX_ITER]
    has_steps_left = pace or state.steps_done < steps
    tensors = checkpoint.model
    if has_steps_left and state.last_model is not None:
        tensors = state.last_model
    try:
        model.load_state_dict(tensors)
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


def training_sources(request: Request) -> list[ConfigSource]:
    """Returns the sources of a training run's config, of which the last is the command line."""
    if request.config is None and request.train is None:
        raise InputError("Give --train DATA, a config, or both.")
    command_line = request.command_line()
    lengths = (request.minutes, request.epochs, command_line.values.get(MAX_ITER))
    if sum(length is not None for length in lengths) > 1:
        raise InputError("Give only one of --minutes, --epochs and SOLVER.MAX_ITER.")
    for flag, length in (("--minutes", request.minutes), ("--epochs", request.epochs)):
        if length is not None and not 0 < length < math.inf:
            raise InputError(f"{flag} must be above 0.")
    return [*(_for_training(file, request) for file in request.config_files()), command_line]


def _for_training(file: ConfigSource, request: Request) -> ConfigSource:
    """A run's config resumes that run, goes on from its model with --train, or else repeats it."""
    if "FORMAT_VERSION" not in file.values:
        return file
    values = dict(file.values)
    trained = values.pop("MODEL.TRAINED_WEIGHTS", "")
    initial = values.pop("MODEL.INITIAL_WEIGHTS", "")
    folder = RunFolder(Path(file.name).parent)
    names_own_folder = not trained or Path(trained).parent == Path(values.get("OUTPUT_DIR", ""))
    if request.resume and names_own_folder and Path(file.name) == folder.config:
        values["OUTPUT_DIR"] = str(folder.path)
    out = RunFolder(request.out or values.get("OUTPUT_DIR", ""))
    goes_on = request.train is not None and out.path.resolve() != folder.path
    is_edited = trained and values.get("MODEL.WEIGHTS") != trained
    if goes_on and not is_edited and file.origin is Origin.RUN:  # The run may have been moved.
        values["MODEL.WEIGHTS"] = str(folder.final)
    elif trained and not is_edited and not goes_on:
        values["MODEL.WEIGHTS"] = initial
    if request.train is not None and (is_edited or request.weights is not None):
        values.pop("INPUT.VALUE_RANGE", None)  # It is of neither this data nor these weights.
    return replace(file, values=values)


def _configure(sources: list[ConfigSource], folder: RunFolder, comm: Comm) -> Settings:
    """Also makes the checks of a training run that need neither data nor weights."""
    settings = configure(sources, training=True)
    cfg = settings.cfg
    registered(HOOKS, cfg.HOOKS)
    registered(AUGMENTATIONS, cfg.INPUT.AUGMENTATIONS)
    if comm.world_size > cfg.SOLVER.IMS_PER_BATCH:
        raise InputError(
            f"SOLVER.IMS_PER_BATCH {cfg.SOLVER.IMS_PER_BATCH} is too small for "
            f"{comm.world_size} processes."
        )
    require_whole_sub_batches(cfg, min(recipe_micro_batch(cfg), cfg.SOLVER.IMS_PER_BATCH))
    require_no_input_among(result_files(folder.path), [*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST])
    log_hardware(cfg, comm.device(cfg.MODEL.DEVICE))
    return settings


def _training_files(data: RunData, train: Dataset) -> TrainingFiles:
    trained = _versions(train)
    left_out = sorted(data.listed.difference(trained))
    return TrainingFiles(trained, left_out, data.held_out, held_out_contents=data.held_out_contents)


def _versions(train: Dataset) -> dict[int, int]:
    return {record["key"]: version_of(record) for record in train.records}


def _log_held_out(data: RunData) -> None:
    if count := len(data.held_out):
        total = count + len(data.listed)
        logger.info(f"Holding out {count} of {total} files ({count / total:.0%}) for validation.")


def _load(model: nn.Module, weights: Weights, cfg: CfgNode) -> None:
    for line in load_weights(model, weights, cfg, evaluating=False):
        logger.info(line)


def _with_epochs(settings: Settings, epochs: float | None, train: Dataset) -> Settings:
    if epochs is None:
        return settings
    samples = epochs * sum(repeat_factors(settings.cfg, train))
    steps = math.ceil(samples / settings["SOLVER.IMS_PER_BATCH"])
    return settings.adopt(Proposal(Rule.ADAPTED, at_length(settings.cfg, steps)))


def require_fit(settings: Settings, data: RunData, saved: Values | None) -> None:
    """Refuses data that does not fit the final config. ``saved`` is that of a resumed run."""
    require_same_scale(settings, data.validation, saved)
    for dataset in (*data.validation, *data.training):
        data.task.data.require_fit(settings.cfg, dataset)


def _build_job(
    request: Request,
    settings: Settings,
    model: nn.Module,
    train: Dataset,
    data: RunData,
    files: TrainingFiles,
    comm: Comm,
) -> Job:
    """Makes the last checks, of which the slowest is decoding the files."""
    cfg = settings.cfg
    micro_batch = _micro_batch(cfg, comm.world_size)
    require_even_sync(cfg, model, micro_batch, comm.world_size)
    data.check_files()
    files.mark(data.validation)
    augmentations = [build(cfg) for build in registered(AUGMENTATIONS, cfg.INPUT.AUGMENTATIONS)]
    return Job(
        cfg,
        model,
        train,
        data.validation,
        repeat_factors(cfg, train),
        micro_batch,
        files,
        extra_augmentations=[*augmentations, *request.augmentations],
        augmentations=lazy_part(settings.lazy, "dataloader.train.mapper.augmentations"),
        lr_multiplier=lazy_part(settings.lazy, "lr_multiplier"),
    )


def repeat_factors(cfg: CfgNode, train: Dataset) -> list[float]:
    """Returns how often each record is drawn in an epoch, on average."""
    if cfg.DATALOADER.SAMPLER_TRAIN == "TrainingSampler":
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
