"""Times a few steps and a validation before a run, to plan its length and its validations."""

import logging
import math
import time
from dataclasses import replace
from datetime import timedelta

from detectron2.config import CfgNode
from detectron2.utils.events import EventStorage
from torch import nn

from ..config import Proposal, Rule
from ..config.optimizer import build_optimizer
from ..config.schedule import at_length
from ..data.dataset import Dataset
from ..data.sampling import Split
from ..engine.checkpoint import Pace
from ..engine.devices import torch_settings
from ..engine.inference import predict_dataset
from ..engine.job import Job
from ..engine.loader import TrainLoader
from ..engine.step import TrainStep
from ..errors import InputError
from .models import build_on_cpu
from .resolve import Settings

logger = logging.getLogger(__name__)

_SECONDS_TO_TIME = 2
_MOST_STEPS = 200
_MOST_FOR_VALIDATION = 0.05


def measure_pace(settings: Settings, job: Job, processes: int) -> Pace:
    """Times a copy of the job's model."""
    # Too low to diverge. At 0, gammas of zero would keep the kernels under their slow check.
    rate = {"SOLVER.BASE_LR": job.cfg.SOLVER.BASE_LR / 100}
    settings = settings.changed(rate | {"MODEL.GN.COMPILE": False})
    cfg = settings.cfg
    model = build_on_cpu(settings)
    model.load_state_dict(job.model.state_dict())
    step_seconds = _time_steps(replace(job, cfg=cfg, model=model.to(job.device)))
    validation_seconds = sum(_time_validation(cfg, model, data) for data in job.validation)
    return Pace(step_seconds / processes, validation_seconds / processes)


def _time_validation(cfg: CfgNode, model: nn.Module, dataset: Dataset) -> float:
    """Times more and more files, so that compiling kernels and starting workers hardly count."""
    count = 1
    while True:
        few = dataset.records[:count]
        began = time.perf_counter()
        predict_dataset(cfg, model, replace(dataset, records=few))
        seconds = time.perf_counter() - began
        if count > 1 and (seconds > _SECONDS_TO_TIME / 4 or count >= len(dataset.records)):
            return seconds * len(dataset.records) / max(len(few), 1)
        count *= 4


def _time_steps(job: Job) -> float:
    cfg = job.cfg
    loader = TrainLoader(cfg, job)
    step = TrainStep(job, [], build_optimizer(cfg, job.model))
    split = Split(cfg.SOLVER.IMS_PER_BATCH, job.micro_batch)
    # The first steps start the workers, and on a GPU they compile kernels and plan convolutions.
    warm_up = 1 if cfg.MODEL.DEVICE == "cpu" else 20
    ends = []
    # Always the same samples, since the first reading of a file also fills the cache.
    batches = loader.micro_batches(split, [0] * _MOST_STEPS)
    with torch_settings(cfg), EventStorage():
        for index in range(min(_MOST_STEPS, warm_up + cfg.SOLVER.MAX_ITER + 1)):
            step.train_on([sample for _ in split.starts for sample in next(batches)])
            ends.append(time.perf_counter())
            if index > warm_up and ends[-1] - ends[warm_up] > _SECONDS_TO_TIME:
                break
    return (ends[-1] - ends[warm_up]) / (len(ends) - warm_up - 1)


def require_time(pace: Pace, deadline: float, minutes: float) -> None:
    """Refuses --minutes, which end at ``deadline``, if they leave no time to train."""
    pace.left = deadline - time.monotonic()
    if not pace.steps_left():
        needed = 2 * (minutes + (pace.validation + pace.step - pace.left) / 60)
        raise InputError(
            f"--minutes {minutes:g} is too short: preparing and scoring the run take all of it. "
            f"Give {math.ceil(needed)} or more."
        )


def fit_length(settings: Settings, pace: Pace, deadline: float) -> Settings:
    """Returns the settings with a schedule for the steps that should fit before ``deadline``.

    The work since ``require_time`` may take half of the time for training. Then the run is late.
    """
    pace.left = max(deadline - time.monotonic(), (pace.left + pace.validation) / 2)
    steps = max(pace.steps_left(), 1)
    return settings.adopt(Proposal(Rule.ADAPTED, at_length(settings.cfg, steps)))


def space_validations(settings: Settings, pace: Pace) -> Settings:
    """Keeps periodic validation to its share of the time, unless the user has set its period."""
    period = settings["TEST.EVAL_PERIOD"]
    least = math.ceil(pace.validation / pace.step / _MOST_FOR_VALIDATION)
    spacing = {"TEST.EVAL_PERIOD": period and max(period, least)}
    note = f"A validation takes {pace.validation:.1f} s, so it is done less often"
    return settings.adopt(Proposal(Rule.SUGGESTED, spacing, note=note))


def announce(cfg: CfgNode, pace: Pace) -> None:
    """Logs how long the run should take."""
    steps = cfg.SOLVER.MAX_ITER
    validations = math.ceil(steps / (cfg.TEST.EVAL_PERIOD or steps))
    seconds = pace.left or steps * pace.step + validations * pace.validation
    expected = timedelta(seconds=math.ceil(seconds))
    logger.info(f"A step takes {pace.step:.2g} s here, so training should take about {expected}.")
