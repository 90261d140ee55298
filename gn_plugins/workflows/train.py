"""A whole training run, from a request to its results."""

import logging
import math
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from ..config import ConfigSource, Origin
from ..config.group_norm import group_norm_values
from ..config.schedule import MAX_ITER
from ..engine.checkpoint import read_weights
from ..engine.devices import keep_freed_memory
from ..engine.distributed import Comm
from ..engine.inference import Evaluation
from ..engine.job import Job
from ..engine.run_folder import RunFolder
from ..errors import InputError
from ..extensions import import_parts
from .conversion import conversion_for
from .inputs import read_training_sets
from .preparation import check_training, load_initial_weights, new_job, resumed_job
from .recipe import choose_recipe
from .request import Request, configure
from .resolve import Settings, resolve
from .timing import announce, fit_length, measure_pace, require_time, space_validations
from .trainer import Trainer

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
        trainer = Trainer(job.cfg, replace(job, comm=comm, hooks=request.hooks))
        trainer.train()
        return trainer.validation.evaluations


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
        job = _start(request, sources, comm)
    else:
        job = resumed_job(request, _configure(sources, comm), comm, *newest)
    folder.save_config(job.cfg)
    return job


def _start(request: Request, sources: list[ConfigSource], comm: Comm) -> Job:
    # The config, the data and the weights are each read once.
    if request.config is None:
        datasets = read_training_sets(resolve(sources))
        seconds_used = time.monotonic() - request.began
        recipe, weights, reasons = choose_recipe(
            sources[-1], datasets, comm.world_size, request.minutes
        )
        logger.info("\n  ".join(reasons))
        settings = _configure([*recipe, *sources], comm)
    else:
        settings = _configure(sources, comm)
        datasets = read_training_sets(settings)
        seconds_used = time.monotonic() - request.began
        weights = read_weights(settings["MODEL.WEIGHTS"]) if settings["MODEL.WEIGHTS"] else None
    began = time.monotonic() - seconds_used  # --minutes leaves the download out.
    settings, job = new_job(request, settings, datasets, weights, comm)
    if not request.is_timed:
        load_initial_weights(job, weights)
        return job

    # A conversion is the longest work, so too little time is refused before it.
    converts = weights is not None and conversion_for(job.cfg, weights) is not None
    if not converts:
        load_initial_weights(job, weights)
    pace = measure_pace(settings, job, comm.world_size)
    if request.minutes is not None:
        deadline = began + 60 * request.minutes - _SECONDS_TO_IMPORT
        require_time(pace, deadline, request.minutes)
    if converts:
        load_initial_weights(job, weights)
    if request.minutes is not None:
        settings = fit_length(settings, pace, deadline)
        job.pace = pace
    settings = space_validations(settings, pace)
    announce(settings.cfg, pace)
    logger.info(
        f"The settings are in {RunFolder(job.cfg.OUTPUT_DIR).config}. "
        "To change them, edit a copy and give it to train."
    )
    return replace(job, cfg=settings.cfg, minutes=request.minutes)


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
    files = [_for_training(file, request) for file in request.config_files()]
    if request.gn:
        if not files or files[-1].lazy is not None:
            raise InputError("--gn changes a YAML config, so give one.")
        values = group_norm_values(resolve([*files, command_line]).cfg)
        files.append(ConfigSource(Origin.PLUGIN, "--gn", values))
    return [*files, command_line]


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


def _configure(sources: list[ConfigSource], comm: Comm) -> Settings:
    return check_training(configure(sources, training=True), comm)
