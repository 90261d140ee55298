"""Saves and stops on Ctrl-C or SIGTERM, and when too many files turn out to be unreadable."""

import logging
import signal
import time

from detectron2.engine import HookBase

from ...errors import InputError, Stopped, capped
from ..job import Job

logger = logging.getLogger(__name__)

# A terminal and a launcher may both deliver one Ctrl-C; only a later one is the user's second.
_ECHO_SECONDS = 1.0


class Interruptions(HookBase):
    def __init__(self, job: Job) -> None:
        self.job, self.signal, self._since = job, 0, 0.0
        # Each unreadable file so far, with the reason.
        self.failed: dict[str, str] = job.state.failed if job.state else {}

    def after_step(self) -> None:
        trainer = self.trainer
        own = {
            name: why
            for batch in trainer.latest_batches
            for s in batch
            for name, why in s["failed"].items()
        }
        # The processes meet once a step, so the wish to log travels with the rest.
        reports = trainer.comm.all_gather((own, self.signal, trainer.step_log.overdue))
        failures, signals, overdue = zip(*reports, strict=True)
        if any(overdue):
            trainer.metrics.read_losses()
        if self._count({name: why for theirs in failures for name, why in theirs.items()}):
            trainer.checkpoints.save()
            raise InputError(
                f"{len(self.failed)} of {len(self.job.repeats)} training files are unreadable, more than "
                f"DATALOADER.MAX_BAD_SHARE: {capped([*self.failed])}. "
                "Fix them and add --resume, or add --resume --skip-bad."
            )
        if max(signals) and not trainer.finished:
            trainer.checkpoints.save()
            raise Stopped(
                max(signals),
                f"Stopped and saved after {trainer.steps_done} steps. Add --resume to continue.",
            )
        if self.failed and trainer.finished:
            logger.warning(
                f"{len(self.failed)} training files were unreadable: {capped([*self.failed])}"
            )

    def _count(self, failed: dict[str, str]) -> bool:
        """Whether newly failed files take the count past the allowed share. One file never does."""
        new, loading = sorted(failed.keys() - self.failed.keys()), self.job.cfg.DATALOADER
        for name in new:
            logger.warning(f"Passing over {name}: {failed[name]}")
        self.failed |= failed
        allowed = max(loading.MAX_BAD_SHARE * len(self.job.repeats), 1)
        return bool(new) and len(self.failed) > allowed and not loading.SKIP_BAD

    def note_signal(self, number: int, _: object) -> None:
        """The first is only noted. A second Ctrl-C stops at once."""
        if not self.signal:
            self.signal, self._since = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._since > _ECHO_SECONDS:
            raise KeyboardInterrupt
