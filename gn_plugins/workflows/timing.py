"""Times a few steps before a run, to say how long it will take or to fit it into --minutes."""

import logging
import math
import time
from dataclasses import dataclass, replace

from detectron2.config import CfgNode
from detectron2.utils.events import EventStorage

from ..config import Proposal, Rule
from ..config.schedule import at_length
from ..engine.devices import torch_settings
from ..engine.distributed import Comm
from ..engine.inference import predict_dataset
from ..engine.job import Job
from ..engine.run_folder import RunFolder
from ..engine.trainer import Trainer
from ..errors import InputError
from .models import build_on_cpu
from .resolve import Settings

logger = logging.getLogger(__name__)

_SECONDS_TO_TIME = 4
_MOST_STEPS = 200
_FILES_TO_TIME = 4
# For checkpoints, and since a machine under steady load runs slower than in its first seconds.
_RESERVE = 0.13
_MOST_FOR_VALIDATION = 0.15


@dataclass(frozen=True)
class Pace:
    """The seconds that one training step and one validation take."""

    step: float
    validation: float

    def seconds_for(self, cfg: CfgNode) -> float:
        """Returns how long the config's whole schedule takes."""
        steps = cfg.SOLVER.MAX_ITER
        validations = math.ceil(steps / (cfg.TEST.EVAL_PERIOD or steps))
        return steps * self.step + validations * self.validation


def measure_pace(settings: Settings, job: Job, processes: int) -> Pace:
    """Times a copy of the job's model, which is made as busy as a trained one."""
    values = job.task.config.timing_values(job.cfg)
    settings = settings.changed(values | {"SOLVER.BASE_LR": 0.0, "MODEL.GN.COMPILE": False})
    cfg = settings.cfg
    model = build_on_cpu(settings)
    model.load_state_dict(job.model.state_dict())
    trainer = Trainer(replace(job, cfg=cfg, model=model), RunFolder(cfg.OUTPUT_DIR), Comm())
    step_seconds = _time_steps(trainer)

    validation_seconds = 0.0
    for dataset in job.validation:
        few = dataset.records[: 1 if cfg.INPUT.TILE else _FILES_TO_TIME]
        began = time.perf_counter()
        predict_dataset(cfg, model, replace(dataset, records=few), Comm())
        seconds_each = (time.perf_counter() - began) / max(len(few), 1)
        validation_seconds += seconds_each * len(dataset.records)
    return Pace(step_seconds / processes, validation_seconds / processes)


def _time_steps(trainer: Trainer) -> float:
    cfg = trainer.cfg
    # The first steps start the workers, and on a GPU they compile kernels and plan convolutions.
    warm_up = 1 if cfg.MODEL.DEVICE == "cpu" else 20
    ends = []
    batches = trainer.micro_batches(trainer.split, range(_MOST_STEPS))
    with torch_settings(cfg), EventStorage():
        for step in range(min(_MOST_STEPS, warm_up + cfg.SOLVER.MAX_ITER + 1)):
            losses = trainer.train_step(0, [next(batches) for _ in trainer.split.starts])
            next(iter(losses.values())).cpu()  # Waits for the device.
            ends.append(time.perf_counter())
            if step > warm_up and ends[-1] - ends[warm_up] > _SECONDS_TO_TIME:
                break
    return (ends[-1] - ends[warm_up]) / (len(ends) - warm_up - 1)


def fit_length(settings: Settings, pace: Pace, seconds: float) -> Settings:
    """Returns the settings with the longest schedule that ends within ``seconds``.

    Validations that would take more than their share of the time are spaced further apart, unless
    the user has set their period.
    """
    seconds *= 1 - _RESERVE
    steps = int(seconds / pace.step)
    while steps > 0:
        schedule = at_length(settings.cfg, steps)
        period = schedule.get("TEST.EVAL_PERIOD", settings["TEST.EVAL_PERIOD"])
        spacing = {}
        if period and pace.validation:
            validations = max(int(_MOST_FOR_VALIDATION * seconds / pace.validation), 1)
            spacing["TEST.EVAL_PERIOD"] = max(period, math.ceil(steps / validations))
        fitted = settings.adopt(Proposal(Rule.ADAPTED, schedule), Proposal(Rule.SUGGESTED, spacing))
        if pace.seconds_for(fitted.cfg) <= seconds:
            return fitted
        steps -= max(steps // 100, 1)
    raise InputError(
        "--minutes is too short: preparing and scoring the run take all of it. Give more."
    )


def announce(cfg: CfgNode, pace: Pace) -> None:
    """Logs how long the run should take, and how often it validates."""
    minutes = pace.seconds_for(cfg) / 60
    if minutes > 120:
        expected = f"{minutes / 60:.1f} hours"
    elif minutes >= 10:
        expected = f"{minutes:.0f} minutes"
    else:
        expected = f"{max(minutes, 0.1):.1f} minutes"
    logger.info(f"A step takes {pace.step:.2g} s here, so training should take about {expected}.")
    period = cfg.TEST.EVAL_PERIOD
    if pace.validation and period:
        when = f"every {period} steps" if period < cfg.SOLVER.MAX_ITER else "only at the end"
        logger.info(f"A validation takes {pace.validation:.1f} s, and is done {when}.")
