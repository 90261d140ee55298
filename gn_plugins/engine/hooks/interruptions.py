"""Saves and stops on Ctrl-C or SIGTERM, and when too many files turn out to be unreadable."""

import logging
import signal
import time

from detectron2.engine import HookBase

from ...errors import InputError, Stopped, capped

logger = logging.getLogger(__name__)

# A terminal and a launcher may both deliver one Ctrl-C; only a later one is the user's second.
_ECHO_SECONDS = 1.0


class Interruptions(HookBase):
    """Lets the processes agree after each step on whether to stop.

    Attributes:
        failed: The name of each training file that was unreadable so far, and the reason.
    """

    def __init__(self) -> None:
        self.signal = 0
        self.signal_time = 0.0
        self.failed: dict[str, str] = {}

    def before_train(self) -> None:
        if state := self.trainer.job.state:
            self.failed = state.failed

    def after_step(self) -> None:
        trainer = self.trainer
        own: dict[str, str] = {}
        for sample in trainer._trainer.samples:
            own |= sample.get("failed", {})
        failures, signals = zip(*trainer.comm.all_gather((own, self.signal)), strict=True)
        self._add_failures({name: why for theirs in failures for name, why in theirs.items()})
        if any(signals) and not trainer.finished:
            trainer.checkpointer.save_step()
            raise Stopped(
                max(signals),
                f"Stopped and saved after {trainer.steps_done} steps. Add --resume to continue.",
            )
        if self.failed and trainer.finished:
            logger.warning(
                f"{len(self.failed)} training files were unreadable: {capped([*self.failed])}"
            )

    def note_signal(self, number: int, _: object) -> None:
        """Handles a signal. The first is only noted, and a second Ctrl-C stops at once."""
        if not self.signal:
            self.signal = number
            self.signal_time = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self.signal_time > _ECHO_SECONDS:
            raise KeyboardInterrupt

    def _add_failures(self, failed: dict[str, str]) -> None:
        """Saves and stops if new failures exceed the allowed share. One file never does."""
        options = self.trainer.cfg.DATALOADER
        total = len(self.trainer.job.repeats)
        new = sorted(failed.keys() - self.failed)
        for name in new:
            logger.warning(f"Passing over {name}: {failed[name]}")
        self.failed |= failed
        allowed = max(options.MAX_BAD_SHARE * total, 1)
        if new and len(self.failed) > allowed and not options.SKIP_BAD:
            self.trainer.checkpointer.save_step()
            raise InputError(
                f"{len(self.failed)} of {total} training files are unreadable, more than "
                f"DATALOADER.MAX_BAD_SHARE: {capped([*self.failed])}. "
                "Fix them and add --resume, or add --resume --skip-bad."
            )
