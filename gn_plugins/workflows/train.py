"""A whole training run: claim the folder, prepare, train and evaluate."""

import logging
import math
from contextlib import ExitStack
from dataclasses import replace

from ..config import Settings
from ..config.schedule import recipe_micro_batch
from ..engine.batch_statistics import require_whole_sub_batches
from ..engine.devices import log_hardware
from ..engine.distributed import World
from ..engine.inference import Evaluation, evaluate_model, write_results
from ..engine.job import Job
from ..engine.results_folder import (
    describe_data,
    describe_file,
    holds_other_results,
    move_results_aside,
)
from ..engine.run_folder import RunFolder
from ..engine.trainer import Trainer
from ..errors import InputError, capped
from ..extensions import HOOKS, import_parts, registered
from .choose import choose_config
from .prepare import prepare_job
from .request import Request, configure

logger = logging.getLogger(__name__)


def train(request: Request, world: World) -> list[Evaluation]:
    """Returns the final evaluation of each validation set."""
    import_parts(request.imports)
    with ExitStack() as held:

        def prepare() -> Job:
            settings = _settings(request, world.size)
            cfg = settings.cfg
            require_whole_sub_batches(cfg, min(recipe_micro_batch(cfg), cfg.SOLVER.IMS_PER_BATCH))
            folder = RunFolder(cfg.OUTPUT_DIR)
            held.enter_context(folder.claimed(request.resume))
            log_hardware(cfg, world.device(cfg.MODEL.DEVICE))
            return prepare_job(settings, request, folder, world.size)

        job = world.from_main(prepare)
        cfg, folder = job.cfg, RunFolder(job.cfg.OUTPUT_DIR)
        logger.info(
            f"Training on {len(job.train.records)} files of {len(job.train.classes)} classes "
            f"({capped(job.train.classes)}): {cfg.SOLVER.MAX_ITER} steps, "
            f"batch size {cfg.SOLVER.IMS_PER_BATCH}, learning rate {cfg.SOLVER.BASE_LR:g}, "
            f"micro-batch {job.micro_batch} on {world.size} x {cfg.MODEL.DEVICE}."
        )
        hooks = [*(build(cfg) for build in registered(HOOKS, cfg.HOOKS)), *request.hooks]
        trainer = Trainer(job, folder, world, hooks)
        trainer.run()
        logger.info(f"Saved {folder.final}")
        evaluations = evaluate_model(cfg, trainer.model, job.validation, world)
        if not evaluations:
            return []
        trainer.validation.record_last(evaluations[0])
        best = trainer.validation.best
        if cfg.TEST.EVAL_PERIOD or best.exists():
            best.offer(trainer.model, evaluations[0].results, trainer.checkpoints.weights)
        if cfg.TEST.KEEP_BEST and best.hand_back(trainer.model, evaluations[0].results):
            evaluations = evaluate_model(cfg, trainer.model, job.validation, world)
        if cfg.TEST.MEDIAN_EPOCHS:
            trainer.validation.epoch_scores.add_medians(evaluations)
        if world.is_main:
            weights = describe_file(folder.final)
            origins = [
                {"data": describe_data(dataset), "weights": weights} for dataset in job.validation
            ]
            if holds_other_results(folder.path, origins):
                move_results_aside(folder.path)
            write_results(cfg, evaluations, origins, folder.path)
        return evaluations


def _settings(request: Request, processes: int) -> Settings:
    if request.minutes is not None and not 0 < request.minutes < math.inf:
        raise InputError("--minutes must be above 0.")
    if request.config is not None:
        return configure(request, training=True)
    own = RunFolder(request.out or "output").config
    if request.resume and own.is_file():  # The choices are made once.
        return configure(replace(request, config=str(own)), training=True)
    config, chosen = choose_config(request, processes)
    return configure(replace(request, config=config), training=True, chosen=chosen)
