"""Records each step: metrics.json, TensorBoard, the log and the progress bar."""

import json
import logging
import os
from collections import deque
from contextlib import closing
from statistics import fmean

from detectron2.engine import HookBase
from detectron2.utils.events import EventStorage, TensorboardXWriter

from ...files import replacing
from ...modeling.batched.statistics import LOG_PERIOD
from ...progress import progress
from ..run_folder import RunFolder

logger = logging.getLogger(__name__)


class Metrics(HookBase):
    """The losses wait on the device until a logging step. Only the first process writes them."""

    def __init__(self) -> None:
        self.recorder: _Recorder | None = None
        self.board_is_behind = False

    def before_train(self) -> None:
        if self.trainer.comm.is_main_process:
            self.recorder = _Recorder(
                self.trainer.folder, self.trainer.start_iter, self.trainer.max_iter
            )

    def before_step(self) -> None:
        # TensorBoard takes a step only once, so it waits for all that the hooks have to say of it.
        if self.board_is_behind and self.recorder is not None:
            self.recorder.board.write()
        self.board_is_behind = False

    def after_step(self) -> None:
        trainer = self.trainer
        if self.recorder is not None:
            self.recorder.bar.update()
        self.board_is_behind = trainer.finished or trainer.ends(LOG_PERIOD)
        if self.board_is_behind or trainer.ends(trainer.cfg.MONITOR.PERIOD):
            self.read_losses()

    def after_train(self) -> None:
        self.before_step()

    def read_losses(self) -> None:
        """Puts the steps since the last call into the trainer's storage. Every process must call it."""
        trainer = self.trainer
        trainer.steps_done -= len(
            trainer.step_log
        )  # The weights stand still after a loss that is not finite.
        for step, values in trainer.step_log.read(trainer.comm):
            trainer.storage.iter, trainer.steps_done = step, step + 1
            trainer.storage.put_scalars(**values)
            if self.recorder is not None:
                self.recorder.record(step, values)

    def add_scores(self, step: int, scores: dict[str, float]) -> None:
        self.board_is_behind = True
        if self.recorder is not None:
            self.recorder.add_scores(step, scores)

    def add_last_scores(self, scores: dict[str, float]) -> None:
        """Opens the files of a finished run again, and adds ``scores`` to its last step."""
        end = self.trainer.steps_done
        if self.trainer.comm.is_main_process:
            self.recorder = _Recorder(self.trainer.folder, end, end)
            with closing(self), EventStorage(end - 1) as storage:
                storage.put_scalars(**scores, smoothing_hint=False)
                self.recorder.add_scores(end - 1, scores)
                self.recorder.board.write()

    def sync(self) -> None:
        """Before a checkpoint, so that no step it holds can be missing from metrics.json."""
        if self.recorder is not None:
            os.fsync(self.recorder.file.fileno())

    def close(self) -> None:
        if self.recorder is not None:
            for part in (self.recorder.bar, self.recorder.board, self.recorder.file):
                part.close()


class _Recorder:
    def __init__(self, folder: RunFolder, start: int, end: int) -> None:
        self.end = end
        self.last_line = _drop_steps_from(folder, start)
        folder.metrics.touch()
        self.file = folder.metrics.open("r+b")
        self.file.seek(0, os.SEEK_END)
        self.board = TensorboardXWriter(str(folder.path), LOG_PERIOD, purge_step=start)
        steps = {"initial": start, "total": end, "disable": start == end}
        self.bar = progress(None, "Training", unit="step", delay=0, leave=True, **steps)
        self.losses: deque[float] = deque(maxlen=LOG_PERIOD)

    def record(self, step: int, values: dict[str, float]) -> None:
        """``values`` are this step's own. TensorBoard gets them from the EventStorage, with the model's."""
        self._write({"iteration": step, **values})
        self.losses.append(values["total_loss"])
        self.bar.set_postfix_str(f"loss {fmean(self.losses):.3f}", refresh=False)
        if (step + 1) % LOG_PERIOD == 0 or step + 1 == self.end:
            logger.debug(
                f"step {step}  "
                + "  ".join(f"{name} {value:.4g}" for name, value in values.items())
            )

    def add_scores(self, step: int, scores: dict[str, float]) -> None:
        """To the newest step's line, which had to be on the disk before the validation began."""
        values = json.loads(self.last_line or "{}")
        if values.get("iteration") == step:
            self.file.seek(-len(self.last_line), os.SEEK_END)
            self._write(values | scores)
            self.file.truncate()

    def _write(self, values: dict[str, float]) -> None:
        self.last_line = json.dumps(values).encode() + b"\n"
        self.file.write(self.last_line)
        self.file.flush()


def _drop_steps_from(folder: RunFolder, start: int) -> bytes:
    """Steps after the checkpoint are taken again, and a kill may have left half a line.

    Returns the last line that is kept.
    """
    last = b""
    if not folder.metrics.exists():
        return last
    with folder.metrics.open("rb") as lines, replacing(folder.metrics) as kept:
        for line in lines:
            try:
                if line.endswith(b"\n") and json.loads(line)["iteration"] < start:
                    kept.write(last := line)
            except (ValueError, KeyError):
                continue
    return last
