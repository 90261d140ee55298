"""The hook that probes a run's layers, and writes monitor.json, TensorBoard's events and the log."""

import logging
import math
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.engine import HookBase

from ...analysis.diagnosis import describe
from ...analysis.monitor_board import MonitorBoard
from ...analysis.monitor_file import append_probe, drop_probes_from, probes_of
from ...analysis.probe import probe
from ...config import changed
from ...data.loaders import TrainingSamples
from ...data.records import Sample
from ...data.sampling import SampleStream
from ...errors import InputError
from ...modeling.norms import has_batch_statistics
from ..devices import naming_memory_setting
from ..job import Job

logger = logging.getLogger(__name__)

# Glorot & Bengio's count for small images. Others get as many as hold the same pixels.
_MOST_EXAMPLES, _SMALL_IMAGE = 300, 32 * 32
_FEWEST_EXAMPLES = 4
_PIXELS_AT_A_TIME = 50 * _SMALL_IMAGE


class Monitor(HookBase):
    """Probes in the first process alone. With period 0 it only drops the lines of steps taken again."""

    def __init__(self, period: int) -> None:
        self.period = period
        self.board: MonitorBoard | None = None
        self.probed = -1

    def before_train(self) -> None:
        trainer = self.trainer
        if not trainer.comm.is_main_process:
            return
        self.folder: Path = trainer.folder.path
        drop_probes_from(self.folder, trainer.start_iter)
        if not self.period:
            return
        self.reported = {
            kind for line in probes_of(self.folder) for kind in line.get("findings", ())
        }
        self.batches = probe_batches(trainer.job)
        if not self.batches:
            logger.warning(
                "None of the monitors' example files could be read, so the monitors are off."
            )
            return
        self.board = MonitorBoard(self.folder / "monitor", trainer.start_iter)
        if trainer.start_iter == trainer.max_iter:
            self._probe(trainer.max_iter)

    def before_step(self) -> None:
        # Not after the step before: a kill between its checkpoint and its probe would lose the line.
        if self.period and self.trainer.iter % self.period == 0:
            self._probe(self.trainer.iter)

    def after_step(self) -> None:
        if self.trainer.iter + 1 == self.trainer.max_iter:
            self._probe(self.trainer.max_iter)

    def after_train(self) -> None:
        if isinstance(
            sys.exc_info()[1], InputError
        ):  # Such as a loss that is not finite: show where.
            with suppress(OSError):
                self._probe(self.trainer.steps_done)
        if self.board is not None:
            self.board.close()

    def _probe(self, steps_done: int) -> None:
        if self.board is None or steps_done == self.probed:
            return
        self.probed = steps_done
        try:
            with naming_memory_setting("Training continues without it."):
                line: dict[str, Any] = {"iteration": steps_done} | probe(
                    self.trainer.model, self.batches
                )
        except InputError as error:
            logger.warning(f"Monitoring at step {steps_done} failed. {error}")
            return
        append_probe(self.folder, line)
        self.board.write(line)
        for kind, names in line["findings"].items():
            if kind not in self.reported:
                self.reported.add(kind)
                logger.warning(f"Step {steps_done}, {describe(kind, names)}")


def probe_batches(job: Job) -> list[list[Sample]]:
    """Training views of validation files, or else of training files: the same for every seed and step."""
    # Bitmasks take any mask, and the validation set's may not be polygons.
    cfg, task = changed(job.cfg, {"INPUT.MASK_FORMAT": "bitmask"}), job.task
    # An image without objects would leave most heads idle.
    choices = (
        task.data.with_labels(dataset.records) for dataset in (*job.validation[:1], job.train)
    )
    records = next(filter(None, choices), job.train.records)
    samples = TrainingSamples(
        records, task.data.mapper(cfg, True, job.extra_augmentations, job.augmentations)
    )
    stream = SampleStream([1.0] * len(records), seed=0)

    first = samples[stream[0]]
    if "image" not in first:
        return []
    pixels = math.prod(first["image"].shape[1:])
    automatic = np.clip(_MOST_EXAMPLES * _SMALL_IMAGE // pixels, _FEWEST_EXAMPLES, _MOST_EXAMPLES)
    count = min(cfg.MONITOR.PROBE_SIZE or int(automatic), len(records))
    size = 1 if task.data.sizes_vary else min(max(_PIXELS_AT_A_TIME // pixels, 1), _MOST_EXAMPLES)
    if has_batch_statistics(job.model):  # They must be as noisy as in training.
        size, count = job.micro_batch, math.ceil(count / job.micro_batch) * job.micro_batch
    drawn = [first, *(samples[stream[place]] for place in range(1, count))]
    readable = [sample if "image" in sample else first for sample in drawn]
    return [readable[start : start + size] for start in range(0, count, size)]
