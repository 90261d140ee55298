"""Records each step: metrics.json, TensorBoard, the log and the progress bar."""

import json
import logging
import math
import os
import time
from collections import deque
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from detectron2.engine import HookBase
from detectron2.evaluation.testing import flatten_results_dict
from detectron2.utils.events import EventStorage, TensorboardXWriter, get_event_storage

from ...files import replacing
from ...modeling.batched.statistics import LOG_PERIOD
from ...progress import progress
from ..checkpoint import Scores
from ..step import SCORE_PREFIX, non_finite_loss

logger = logging.getLogger(__name__)

# However slow the steps are, they are logged about this often.
_MOST_SECONDS = 10


@dataclass
class StepMetrics:
    """What one process has measured in one step.

    Attributes:
        losses: Each loss's and training score's share of the global batch's, for each of the M
            micro-batches: a tensor of shape (M,) until it is read from the device, and then a list.
        sample_names: The names of each micro-batch's samples.
        scalars: The learning rate and the times.
    """

    losses: dict[str, Any]
    sample_names: list[list[str]]
    scalars: dict[str, float]

    def require_finite(self, iteration: int) -> None:
        for index, names in enumerate(self.sample_names):
            bad = [name for name, loss in self.losses.items() if not math.isfinite(loss[index])]
            if bad:
                raise non_finite_loss(iteration, bad, names)


class Metrics(HookBase):
    """Keeps the losses on the device until a logging step. Only the main process writes them."""

    def __init__(self) -> None:
        self.unread: list[StepMetrics] = []
        self.last_read = -math.inf  # The first step is read at once.
        self.recent_losses: deque[float] = deque(maxlen=LOG_PERIOD)
        self.is_writing = False
        self.board_is_behind = False

    def before_train(self) -> None:
        self._open()

    def before_step(self) -> None:
        self._update_board()

    def after_step(self) -> None:
        trainer = self.trainer
        if self.is_writing:
            self.bar.total = trainer.max_iter
            self.bar.update()
        self.board_is_behind = trainer.finished or trainer.at_end_of(LOG_PERIOD)
        if self.board_is_behind or trainer.at_end_of(trainer.cfg.MONITOR.PERIOD):
            self.read_losses()

    def after_train(self) -> None:
        self._update_board()

    def is_overdue(self) -> bool:
        return time.monotonic() - self.last_read > _MOST_SECONDS

    def read_losses(self) -> None:
        """Records the steps since the last call. Every process must call it.

        Raises:
            Diverged: At the first step with a loss that is not finite in any process.
        """
        trainer = self.trainer
        steps = self.unread
        self.unread = []
        self.last_read = time.monotonic()
        if not steps:
            return
        # A step counts only if its loss is finite, since the weights stand still otherwise.
        trainer.steps_done -= len(steps)
        _copy_losses_to_host(steps)
        for own, *by_process in zip(steps, *trainer.comm.all_gather(steps), strict=True):
            iteration = trainer.steps_done
            for step in by_process:
                step.require_finite(iteration)
            values = {}
            for name in own.losses:
                values[name] = sum(sum(step.losses[name]) for step in by_process)
            values["total_loss"] = sum(
                value for name, value in values.items() if not name.startswith(SCORE_PREFIX)
            )
            values |= own.scalars
            trainer.steps_done += 1
            trainer.storage.iter = iteration
            trainer.storage.put_scalars(**values)
            if self.is_writing:
                self._write_step(iteration, values)

    def add_scores(self, by_kind: Scores) -> None:
        """Adds validation scores to the latest step, whose line is already on the disk."""
        scores = flatten_results_dict(by_kind)  # By names such as bbox/AP.
        get_event_storage().put_scalars(**scores, smoothing_hint=False)
        self.board_is_behind = True
        if not self.is_writing:
            return
        values = json.loads(self.last_line or "{}")
        if values.get("iteration") == self.trainer.steps_done - 1:
            self.file.seek(-len(self.last_line), os.SEEK_END)
            self._write_line(values | scores)
            self.file.truncate()

    def add_final_scores(self, scores: Scores) -> None:
        """Opens the files of a finished run again, and adds ``scores`` to its last step."""
        self._open()
        with closing(self), EventStorage(self.trainer.steps_done - 1):
            self.add_scores(scores)
            self._update_board()

    def sync(self) -> None:
        """Call this before a checkpoint, so that none of its steps is missing from metrics.json."""
        if self.is_writing:
            os.fsync(self.file.fileno())

    def close(self) -> None:
        if self.is_writing:
            self.bar.close()
            self.board.close()
            self.file.close()

    def _open(self) -> None:
        trainer = self.trainer
        if not trainer.comm.is_main_process:
            return
        path = trainer.folder.metrics
        start = trainer.steps_done
        path.touch()
        self.last_line = _drop_steps_from(path, start)
        self.file = path.open("r+b")
        self.file.seek(0, os.SEEK_END)
        self.board = TensorboardXWriter(str(path.parent), LOG_PERIOD, purge_step=start)
        self.bar = progress(
            None,
            "Training",
            unit="step",
            delay=0,
            leave=True,
            initial=start,
            total=trainer.max_iter,
            hidden=trainer.finished,
        )
        self.is_writing = True

    def _update_board(self) -> None:
        """TensorBoard takes a step only once, so this waits until all hooks are done with it."""
        if self.board_is_behind and self.is_writing:
            self.board.write()
        self.board_is_behind = False

    def _write_step(self, step: int, values: dict[str, float]) -> None:
        self._write_line({"iteration": step, **values})
        self.recent_losses.append(values["total_loss"])
        self.bar.set_postfix_str(f"loss {fmean(self.recent_losses):.3f}", refresh=False)
        if self.trainer.finished or self.trainer.at_end_of(LOG_PERIOD):
            text = "  ".join(f"{name} {value:.4g}" for name, value in values.items())
            logger.debug(f"step {step}  {text}")

    def _write_line(self, values: dict[str, float]) -> None:
        self.last_line = json.dumps(values).encode() + b"\n"
        self.file.write(self.last_line)
        self.file.flush()


def _copy_losses_to_host(steps: list[StepMetrics]) -> None:
    """Turns each tensor of losses into a list, with a single wait for the device."""
    tensors = [loss for step in steps for loss in step.losses.values()]
    numbers = iter(torch.cat(tensors).tolist())
    for step in steps:
        for name in step.losses:
            step.losses[name] = [next(numbers) for _ in step.sample_names]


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
