"""Corrects a run's length while it trains: by the clock, or by its validation scores."""

import logging
import time

from detectron2.engine import HookBase

from ...analysis.json_lines import read_steps
from ..checkpoint import Pace

logger = logging.getLogger(__name__)

# A smaller correction, as a share of the steps that are left, is not worth a new schedule.
_LEAST_CORRECTION = 0.03
# A score still climbs if the last quarter of the steps has raised it by this factor.
_STEEP = 1.15


class Clock(HookBase):
    """Makes a run end when its --minutes are over, however the machine's speed changes.

    metrics.json records the length after each step. A resumed run takes the lengths from there as
    far as they go, so that it repeats the lost steps exactly.
    """

    def __init__(self, pace: Pace) -> None:
        self.pace = pace
        self.read_at = time.monotonic()
        self.steps_timed = 0

    def before_train(self) -> None:
        lines = read_steps(self.trainer.folder.metrics) if self.trainer.steps_done else ()
        self.recorded = {line["iteration"]: line.get("max_iter") for line in lines}

    def before_step(self) -> None:
        self._read_clock()

    def after_step(self) -> None:
        trainer = self.trainer
        seconds = self._read_clock()
        # A mean that favours recent steps, and leaves out the first, which starts the loader.
        self.pace.step += (seconds - self.pace.step) * self._weight()
        self.steps_timed += 1
        trainer.set_length(trainer.comm.run_on_main(self._length))
        trainer.metrics.unread[-1].scalars["max_iter"] = trainer.max_iter

    def _read_clock(self) -> float:
        """Returns the seconds since the last call, and takes them from those that are left."""
        seconds = time.monotonic() - self.read_at
        self.read_at += seconds
        self.pace.left -= seconds
        return seconds

    def _weight(self) -> float:
        return min(self.steps_timed / 20, 3 / (self.steps_timed + 1))

    def _length(self) -> int:
        trainer = self.trainer
        planned = trainer.max_iter - trainer.steps_done
        fitting = self.pace.steps_left()
        if abs(fitting - planned) < _LEAST_CORRECTION * planned:
            fitting = planned
        return self.recorded.get(trainer.iter) or trainer.steps_done + fitting


def length_for_scores(scores: dict[int, float], length: int, period: int, most: int) -> int:
    """Lengthens a run that is about to end on a steep climb, and shortens one that has been flat.

    Args:
        scores: The validation scores so far, by the number of steps done.
        length: The steps that are planned.
        period: The steps between two validations.
        most: The greatest length.
    """
    done = max(scores)

    def best_until(step: float) -> float:
        return max((score for own, score in scores.items() if own <= step), default=-1)

    is_climbing = 0 <= _STEEP * best_until(0.75 * done) < scores[done]
    if is_climbing and length <= done + period and length < most:
        longer = min(2 * length, most)
        logger.info(f"The score still climbs steeply, so the run takes {longer} steps.")
        return longer
    if 0 < best_until(done) == best_until(done / 3) and 2 * done >= length:
        shorter = min(done + period // 4 + 1, length)  # These steps are at a low learning rate.
        logger.info(f"The score has long been flat, so the run takes {shorter} steps.")
        return shorter
    return length
