"""Moves a run with --minutes through its schedule, and ends it on time."""

import time
from collections import deque
from statistics import median

from detectron2.engine import HookBase

from ...config import changed
from ...config.schedule import at_length
from ..checkpoint import Pace

# A step's time is the median of this many, so that a pause or a first compilation is not training.
_RECENT_STEPS = 5


class Clock(HookBase):
    """Keeps ``pace`` up to date, by the main process's clock."""

    def __init__(self, pace: Pace) -> None:
        self.pace = pace
        self.ends_at = time.monotonic() + pace.left
        self.recent = deque([pace.step] * 2, maxlen=_RECENT_STEPS)

    def before_step(self) -> None:
        self.step_began = time.monotonic()

    def after_step(self) -> None:
        trainer = self.trainer
        pace = self.pace
        now = time.monotonic()
        self.recent.append(now - self.step_began)
        pace.step = median(self.recent)
        pace.left = self.ends_at - now
        steps_left = trainer.comm.run_on_main(pace.steps_left)
        # The step has used this share of the time that was left for training.
        pace.progress += (1 - pace.progress) / (steps_left + 1)
        trainer.max_iter = trainer.steps_done + steps_left
        trainer.metrics.unread[-1].scalars["max_iter"] = trainer.max_iter
        if trainer.finished:
            self._record_length()

    def _record_length(self) -> None:
        """From now on, the run is one of a fixed length."""
        trainer = self.trainer
        schedule = at_length(trainer.cfg, trainer.steps_done)
        schedule.pop("TEST.EVAL_PERIOD", None)
        trainer.cfg = trainer.job.cfg = changed(trainer.cfg, schedule)
        trainer.job.pace = None
        trainer.comm.run_on_main(lambda: trainer.folder.save_config(trainer.cfg))
