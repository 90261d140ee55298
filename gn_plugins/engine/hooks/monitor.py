"""Probes a run's layers, and writes monitor.json, TensorBoard's events and the log."""

import logging
import math
import sys
from contextlib import suppress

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
from ...tasks.recipe import clamp
from ..devices import catch_out_of_memory
from ..job import Job

logger = logging.getLogger(__name__)

# Glorot & Bengio's count for small images. Others get as many as hold the same pixels.
_MOST_EXAMPLES = 300
_SMALL_IMAGE = 32 * 32
_FEWEST_EXAMPLES = 4
_PIXELS_AT_A_TIME = 50 * _SMALL_IMAGE


class Monitor(HookBase):
    """Probes the layers in the main process.

    Args:
        period: The steps between probes. With 0 it only drops the lines of steps taken again.
    """

    def __init__(self, period: int) -> None:
        self.period = period
        self.board: MonitorBoard | None = None
        self.last_probed = -1
        self.reported: set[str] = set()

    def before_train(self) -> None:
        trainer = self.trainer
        if not trainer.comm.is_main_process:
            return
        folder = trainer.folder.path
        drop_probes_from(folder, trainer.start_iter)
        if not self.period:
            return
        for line in probes_of(folder):
            self.reported.update(line.get("findings", ()))
        self.batches = _probe_batches(trainer.job)
        if not self.batches:
            logger.warning(
                "None of the monitors' example files could be read, so the monitors are off."
            )
            return
        self.board = MonitorBoard(folder / "monitor", trainer.start_iter)
        self.after_step()  # There may be no step left.

    def before_step(self) -> None:
        # Not after the step before, where a kill just after the checkpoint would lose the line.
        if self.trainer.at_end_of(self.period):
            self._probe()

    def after_step(self) -> None:
        if self.trainer.finished:
            self._probe()

    def after_train(self) -> None:
        # After an error such as a loss that is not finite, a probe shows where it arose.
        if isinstance(sys.exc_info()[1], InputError):
            with suppress(OSError):
                self._probe()
        if self.board is not None:
            self.board.close()

    def _probe(self) -> None:
        step = self.trainer.steps_done
        if self.board is None or step == self.last_probed:
            return
        self.last_probed = step
        try:
            with catch_out_of_memory("Training continues without it."):
                line = {"iteration": step} | probe(self.trainer.model, self.batches)
        except InputError as error:
            logger.warning(f"Monitoring at step {step} failed. {error}")
            return
        append_probe(self.trainer.folder.path, line)
        self.board.write(line)
        for kind, names in line["findings"].items():
            if kind not in self.reported:
                self.reported.add(kind)
                logger.warning(f"Step {step}, {describe(kind, names)}")


def _probe_batches(job: Job) -> list[list[Sample]]:
    """Returns training views of validation files, or else of training files, whatever the seed."""
    data = job.task.data
    records = job.train.records
    # An image without objects would leave most heads idle.
    for dataset in (job.train, *job.validation[:1]):
        records = data.with_labels(dataset.records) or records
    # Bitmasks take any mask, and the validation set's may not be polygons.
    cfg = changed(job.cfg, {"INPUT.MASK_FORMAT": "bitmask"})
    mapper = data.mapper(cfg, True, job.extra_augmentations, job.augmentations)
    samples = TrainingSamples(records, mapper)
    stream = SampleStream([1.0] * len(records), seed=0)

    first = samples[stream[0]]
    if "image" not in first:
        return []
    pixels = math.prod(first["image"].shape[1:])
    automatic = clamp(_MOST_EXAMPLES * _SMALL_IMAGE // pixels, _FEWEST_EXAMPLES, _MOST_EXAMPLES)
    count = min(cfg.MONITOR.PROBE_SIZE or automatic, len(records))
    if has_batch_statistics(job.model):  # They must be as noisy as in training.
        size = job.micro_batch
        count = math.ceil(count / size) * size
    elif data.sizes_vary:
        size = 1
    else:
        size = clamp(_PIXELS_AT_A_TIME // pixels, 1, _MOST_EXAMPLES)
    examples = [first]
    for index in range(1, count):
        sample = samples[stream[index]]
        examples.append(sample if "image" in sample else first)
    return [examples[start : start + size] for start in range(0, count, size)]
