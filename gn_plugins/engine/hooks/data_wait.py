"""Says once that a run spends much of its time waiting for data, and what would help."""

import logging

from detectron2.engine import HookBase

from ..devices import usable_cores

logger = logging.getLogger(__name__)

_MOST_WAITING = 1 / 3
_SECONDS_TO_JUDGE_BY = 30
# The first pass over the data fills the cache, so it does not count unless it is longer than this.
_MOST_FIRST_STEPS = 1000


class DataWait(HookBase):
    """Judges the steps after the first pass over the data. Workers would not speed up a table."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.waiting = 0.0

    def after_step(self) -> None:
        trainer = self.trainer
        first_pass = len(trainer.job.repeats) / trainer.cfg.SOLVER.IMS_PER_BATCH
        is_early = trainer.iter <= trainer.start_iter or trainer.iter < min(
            first_pass, _MOST_FIRST_STEPS
        )
        if is_early or trainer.job.train.in_memory or self.seconds > _SECONDS_TO_JUDGE_BY:
            return
        self.seconds += trainer.storage.history("time").latest()
        self.waiting += trainer.storage.history("data_time").latest()
        share = self.waiting / self.seconds
        if self.seconds > _SECONDS_TO_JUDGE_BY and share > _MOST_WAITING:
            logger.warning(f"This run waits for data {share:.0%} of the time. {self._remedy()}")

    def _remedy(self) -> str:
        workers = usable_cores() // self.trainer.comm.local_size
        if self.trainer.cfg.DATALOADER.NUM_WORKERS < workers > 1:
            return f"Press Ctrl-C, and add: --resume DATALOADER.NUM_WORKERS {workers}"
        return (
            "Every core is loading already. If the files are large, resume it with a higher "
            "DATALOADER.CACHE_GB. Otherwise it needs more cores or a faster disk."
        )
