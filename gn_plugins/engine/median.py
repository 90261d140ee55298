"""TEST.MEDIAN_EPOCHS: the median of the scores at the ends of a run's last epochs."""

import logging
import math
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

from detectron2.config import CfgNode

from ..config import as_lists, flatten
from .checkpoint import Scores, TrainerState
from .inference import Evaluation

logger = logging.getLogger(__name__)

_NO_EFFECT_ON_SCORES = ("TEST.MEDIAN_EPOCHS", "TEST.EVAL_PERIOD")


def last_epoch_ends(count: int, epoch_size: int, batch: int, max_iter: int) -> list[int]:
    """The steps done at the end of each of the last ``count`` epochs. The last one ends with the run."""
    epochs = max(round(max_iter * batch / epoch_size), 1)
    ends = [
        math.ceil(epoch * epoch_size / batch) for epoch in range(max(epochs - count + 1, 1), epochs)
    ]
    return sorted({*ends, max_iter}) if count else []


class EpochScores:
    """The scores so far, which travel in the run's checkpoints."""

    def __init__(self, cfg: CfgNode, epoch_size: int, state: TrainerState | None) -> None:
        solver = cfg.SOLVER
        self.steps = last_epoch_ends(
            cfg.TEST.MEDIAN_EPOCHS, epoch_size, solver.IMS_PER_BATCH, solver.MAX_ITER
        )
        # For each step, those of each validation set.
        self.by_step: dict[int, list[Scores]] = {}
        if state is not None and _tested_alike(flatten(cfg), state.settings):
            self.by_step = dict(state.epoch_scores)

    def lacks(self, step: int) -> bool:
        return step in self.steps and step not in self.by_step

    def add(self, step: int, evaluations: Sequence[Evaluation]) -> None:
        self.by_step[step] = [evaluation.scores() for evaluation in evaluations]

    def add_medians(self, final: Sequence[Evaluation]) -> None:
        """Put ``"median"`` into the results of the final evaluation, which is the last epoch's."""
        self.add(self.steps[-1], final)
        steps = [step for step in self.steps if step in self.by_step]
        if steps != self.steps:
            logger.info(
                f"The median is over {len(steps)} of the last {len(self.steps)} epochs: "
                "the others ended before the run had its present length and test settings."
            )
        for index, evaluation in enumerate(final):
            epochs = [self.by_step[step][index] for step in steps]
            medians = {
                kind: {
                    name: median(e[kind][name] for e in epochs if name in e[kind])
                    for name in scores
                }
                for kind, scores in epochs[-1].items()
            }
            evaluation.results["median"] = {"steps": steps, **medians}


def _tested_alike(settings: Mapping[str, Any], saved: Mapping[str, Any]) -> bool:
    keys = [key for key in settings if "TEST" in key]
    return all(
        as_lists(settings[key]) == as_lists(saved.get(key))
        for key in keys
        if key not in _NO_EFFECT_ON_SCORES
    )
