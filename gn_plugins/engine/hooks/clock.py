"""Moves a run with --minutes through its schedule, and ends it on time."""

import time
from collections import deque
from statistics import median

from detectron2.engine import HookBase

from ...config import changed
from ...config.schedule import at_length

# A step's time is the median of this many, so that a pause or a first compilation is not training.
_RECENT_STEPS = 5


class Clock(HookBase):
    """Keeps the job's ``pace`` up to date if it has one, by the main process's clock."""

    def before_train(self) -> None:
        if pace := self.trainer.job.pace:
            self.ends_at = time.monotonic() + pace.left
            self.recent = deque([pace.step] * 2, maxlen=_RECENT_STEPS)

    def before_step(self) -> None:
        self.step_began = time.monotonic()

    def after_step(self) -> None:
        trainer = self.trainer
        pace = trainer.job.pace
        if pace is None:
            return
        now = time.monotonic()
        self.recent.append(now - self.step_began)
        pace.step = median(self.recent)
        pace.left = self.ends_at - now
        steps_left = trainer.comm.run_on_main(pace.steps_left)
        # The step has used this share of the time that was left for training.
        pace.progress += (1 - pace.progress) / (steps_left + 1)
        trainer.max_iter = trainer.steps_done + steps_left
        trainer.storage.put_scalar("max_iter", trainer.max_iter, smoothing_hint=False)
        if trainer.finished:
            self._record_length()

    def _record_length(self) -> None:
        """From now on, the run is one of a fixed length."""
        trainer = self.trainer
        schedule = at_length(trainer.job.cfg, trainer.steps_done)
        schedule.pop("TEST.EVAL_PERIOD", None)
        trainer.set_config(changed(trainer.job.cfg, schedule))
        trainer.job.pace = None
        trainer.comm.run_on_main(lambda: trainer.folder.save_config(trainer.cfg))
