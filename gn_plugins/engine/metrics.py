"""Records each step: metrics.json, TensorBoard, the log and the progress bar."""

import json
import logging
import os
from collections import deque
from statistics import fmean

from detectron2.utils.events import TensorboardXWriter

from ..files import replacing
from ..modeling.batched.statistics import LOG_PERIOD
from ..progress import progress
from .run_folder import RunFolder

logger = logging.getLogger(__name__)


class Recorder:
    def __init__(self, folder: RunFolder, start: int, end: int) -> None:
        self.end = end
        _drop_steps_from(folder, start)
        self.file = folder.metrics.open("a")
        self.board = TensorboardXWriter(str(folder.path), LOG_PERIOD, purge_step=start)
        self.bar = progress(None, "Training", initial=start, total=end, unit="step", delay=0, leave=True)
        self.losses: deque[float] = deque(maxlen=LOG_PERIOD)

    def advance(self) -> None:
        self.bar.update()

    def record(self, step: int, values: dict[str, float]) -> None:
        """``values`` are this step's own; TensorBoard also gets what the model put in the EventStorage."""
        self.file.write(json.dumps({"iteration": step, **values}) + "\n")
        self.file.flush()
        self.losses.append(values["total_loss"])
        self.bar.set_postfix_str(f"loss {fmean(self.losses):.3f}", refresh=False)
        if (step + 1) % LOG_PERIOD == 0 or step + 1 == self.end:
            self.board.write()
            logger.debug(
                f"step {step}  " + "  ".join(f"{name} {value:.4g}" for name, value in values.items())
            )

    def sync(self) -> None:
        """Before a checkpoint, so that no step it holds can be missing from metrics.json."""
        os.fsync(self.file.fileno())

    def close(self) -> None:
        self.bar.close()
        self.board.close()
        self.file.close()


def _drop_steps_from(folder: RunFolder, start: int) -> None:
    """Steps after the checkpoint are taken again, and a kill may have left half a line."""
    if not folder.metrics.exists():
        return
    with folder.metrics.open("rb") as lines, replacing(folder.metrics) as kept:
        for line in lines:
            try:
                if line.endswith(b"\n") and json.loads(line)["iteration"] < start:
                    kept.write(line)
            except (ValueError, KeyError):
                continue
