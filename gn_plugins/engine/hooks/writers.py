"""Records a run: metrics.json, TensorBoard, the log and the progress bar.

The writers begin at their first use, since only then is it known where a resumed run begins.
"""

import json
import logging
import os
import weakref
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from detectron2.engine import HookBase
from detectron2.utils.events import EventWriter, TensorboardXWriter

from ...files import replacing
from ...modeling.batched.statistics import LOG_PERIOD
from ...progress import progress

logger = logging.getLogger(__name__)


class MetricsFile(EventWriter, HookBase):
    """Writes metrics.json, with one line for each step that has all the scalars of that step."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = weakref.proxy(trainer)
        self.path = trainer.folder.metrics

    @cached_property
    def last_line(self) -> bytes:
        self.path.touch()
        return _drop_steps_from(self.path, self.trainer.start_iter)

    def before_train(self) -> None:
        self.write()

    def after_step(self) -> None:
        self.write()

    def write(self) -> None:
        """Adds to the last line what later hooks have put in its step, and writes any new step."""
        last = json.loads(self.last_line or "{}")
        lines = {last["iteration"]: last} if last else {}
        for name, (value, step) in self.trainer.storage.latest().items():
            step = min(step, self.trainer.steps_done - 1)  # The final scores come after the end.
            if step >= last.get("iteration", 0):
                lines.setdefault(step, {"iteration": step})[name] = value
        with self.path.open("r+b") as file:
            file.seek(-len(self.last_line), os.SEEK_END)
            for step in sorted(lines):
                self.last_line = json.dumps(lines[step]).encode() + b"\n"
                file.write(self.last_line)
            file.truncate()


class Board(EventWriter):
    """detectron2's TensorBoard writer, which replaces the steps that a resumed run takes again."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = weakref.proxy(trainer)

    @cached_property
    def writer(self) -> TensorboardXWriter:
        trainer = self.trainer
        # The final scores come after the last step.
        first = trainer.start_iter + (trainer.start_iter == trainer.max_iter)
        return TensorboardXWriter(str(trainer.folder.path), LOG_PERIOD, purge_step=first)

    def write(self) -> None:
        self.writer.write()

    def close(self) -> None:
        self.writer.close()


class ProgressBar(HookBase):
    def before_train(self) -> None:
        trainer = self.trainer
        self.bar = progress(
            None,
            "Training",
            unit="step",
            delay=0,
            leave=True,
            initial=trainer.start_iter,
            total=trainer.max_iter,
            hidden=trainer.finished,
        )

    def after_step(self) -> None:
        trainer = self.trainer
        loss = trainer.storage.history("total_loss").avg(LOG_PERIOD)
        self.bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
        self.bar.total = trainer.max_iter
        self.bar.update()
        if trainer.finished or trainer.at_end_of(LOG_PERIOD):
            latest = trainer.storage.latest().items()
            text = "  ".join(f"{name} {value:.4g}" for name, (value, _) in latest)
            logger.debug(f"step {trainer.iter}  {text}")

    def after_train(self) -> None:
        self.bar.close()


def _drop_steps_from(path: Path, start: int) -> bytes:
    """Removes the steps that will be taken again, and any half line that a kill has left.

    Returns:
        The last line that is kept.
    """
    last = b""
    with path.open("rb") as lines, replacing(path) as kept:
        for line in lines:
            with suppress(ValueError, KeyError):
                if line.endswith(b"\n") and json.loads(line)["iteration"] < start:
                    kept.write(line)
                    last = line
    return last
