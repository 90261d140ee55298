"""Times a few steps before a run, to say how long it will take or to fit it into --minutes."""

import logging
import math
import time
from dataclasses import dataclass, replace

from detectron2.utils.events import EventStorage

from ..config import Changes, Settings
from ..config.schedule import at_length
from ..data.loaders import seeded_everywhere
from ..engine.devices import torch_settings
from ..engine.distributed import World
from ..engine.inference import predict_dataset
from ..engine.job import Job
from ..engine.run_folder import RunFolder
from ..engine.trainer import Trainer
from ..errors import InputError
from .models import build_on_cpu

logger = logging.getLogger(__name__)

_SECONDS_TO_TIME, _MOST_STEPS, _FILES_TO_TIME = 4, 200, 4
# For checkpoints, and since a machine under steady load runs slower than in its first seconds.
_RESERVE = 0.13
_MOST_FOR_VALIDATION = 0.15
_PERIOD = "TEST.EVAL_PERIOD"


@dataclass(frozen=True)
class Pace:
    """In seconds."""

    step: float
    validation: float

    def of_run(self, settings: Settings) -> float:
        steps, period = settings["SOLVER.MAX_ITER"], settings["TEST.EVAL_PERIOD"]
        return steps * self.step + self.validation * (math.ceil(steps / period) if period else 1)


def measure_pace(settings: Settings, job: Job, processes: int) -> Pace:
    """On a copy of the model, which is made as busy as a trained one."""
    settings = settings.changed(
        job.task.full_load(job.cfg) | {"SOLVER.BASE_LR": 0.0, "MODEL.GN.COMPILE": False}
    )
    cfg, world = settings.cfg, World()
    with seeded_everywhere(0):
        model = build_on_cpu(settings)
    model.load_state_dict(job.model.state_dict())
    trainer = Trainer(
        replace(job, cfg=cfg, model=model, state=None), RunFolder(cfg.OUTPUT_DIR), world
    )
    # The first steps also start the workers, and on a GPU they compile kernels and plan convolutions.
    warm_up, ends = 1 if cfg.MODEL.DEVICE == "cpu" else 20, []
    batches = trainer.micro_batches(trainer.split, range(_MOST_STEPS))
    with torch_settings(cfg), EventStorage():
        for step in range(min(_MOST_STEPS, warm_up + cfg.SOLVER.MAX_ITER + 1)):
            losses = trainer.train_step(0, [next(batches) for _ in trainer.split.starts])
            next(iter(losses.values())).cpu()  # Waits for the device.
            ends.append(time.perf_counter())
            if step > warm_up and ends[-1] - ends[warm_up] > _SECONDS_TO_TIME:
                break
    del batches
    step_seconds, validation = (ends[-1] - ends[warm_up]) / (len(ends) - warm_up - 1), 0.0
    for dataset in job.validation:
        began, few = time.perf_counter(), dataset.records[: 1 if cfg.INPUT.TILE else _FILES_TO_TIME]
        predict_dataset(cfg, model, replace(dataset, records=few), world)
        validation += (time.perf_counter() - began) * len(dataset.records) / max(len(few), 1)
    return Pace(step_seconds / processes, validation / processes)


def fitted_length(settings: Settings, pace: Pace, seconds: float) -> Changes:
    """Returns the longest schedule that ends within ``seconds``.

    Validations that would take more than their share of the time are spaced further apart, unless
    the user has set their period.
    """
    seconds *= 1 - _RESERVE
    steps = int(seconds / pace.step)
    while steps > 0:
        changes = {
            key: value
            for key, value in at_length(settings.cfg, steps).items()
            if not settings.typed(key)
        }
        period = changes.get(_PERIOD, settings[_PERIOD])
        if period and pace.validation and not settings.given(_PERIOD):
            validations = max(int(_MOST_FOR_VALIDATION * seconds / pace.validation), 1)
            changes[_PERIOD] = max(period, math.ceil(steps / validations))
        if pace.of_run(settings.changed(changes)) <= seconds:
            return changes
        steps -= max(steps // 100, 1)
    raise InputError(
        "--minutes is too short: preparing and scoring the run take all of it. Give more."
    )


def announce(settings: Settings, pace: Pace) -> None:
    minutes = pace.of_run(settings) / 60
    expected = (
        f"{minutes / 60:.1f} hours"
        if minutes > 120
        else f"{max(minutes, 0.1):.{int(minutes < 10)}f} minutes"
    )
    logger.info(f"A step takes {pace.step:.2g} s here, so training should take about {expected}.")
    period = settings[_PERIOD]
    if pace.validation and period:
        is_periodic = period < settings["SOLVER.MAX_ITER"]
        when = f"every {period} steps" if is_periodic else "only at the end"
        logger.info(f"A validation takes {pace.validation:.1f} s, and is done {when}.")
