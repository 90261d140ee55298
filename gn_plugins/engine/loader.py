"""A run's training data, which is the same after a resume and on any number of processes."""

import sys
from collections.abc import Iterator, Sequence

from detectron2.config import CfgNode

from ..data.loaders import TrainingSamples, build_loader
from ..data.records import Sample
from ..data.sampling import MicroBatches, SampleStream, Split
from ..errors import InputError, capped
from .job import Job


class TrainLoader:
    """Yields this process's part of each global batch, from the job's first step and without end.

    Args:
        cfg: Says how to augment and to load.
        job: It is read when the first batch is asked for, so a resume may still change it.
    """

    def __init__(self, cfg: CfgNode, job: Job) -> None:
        self.cfg = cfg
        self.job = job

    def __iter__(self) -> Iterator[list[Sample]]:
        job = self.job
        solver = job.cfg.SOLVER
        split = Split(solver.IMS_PER_BATCH, job.micro_batch, job.comm.rank, job.comm.world_size)
        batches = self.micro_batches(split, range(job.first_step, sys.maxsize))
        for first in batches:
            yield first + [sample for _ in split.starts[1:] for sample in next(batches)]

    def micro_batches(self, split: Split, steps: Sequence[int]) -> Iterator[list[Sample]]:
        """Loads training data.

        Args:
            split: Which micro-batches of each global batch this process takes.
            steps: The steps whose micro-batches to yield, in their order.
        """
        job = self.job
        options = self.cfg.DATALOADER
        data = job.task.data
        mapper = data.mapper(self.cfg, True, job.extra_augmentations, job.augmentations)
        ratios = None
        if data.sizes_vary and options.ASPECT_RATIO_GROUPING:
            ratios = [record["width"] / record["height"] for record in job.train.records]
        sampler = MicroBatches(SampleStream(job.repeats, job.cfg.SEED), split, steps, ratios)
        samples = TrainingSamples(job.train.records, mapper)
        for batch in build_loader(samples, sampler, options.NUM_WORKERS, job.device.type == "cuda"):
            for sample in batch:
                if "image" not in sample:
                    reasons = [f"{name} ({why})" for name, why in sample["failed"].items()]
                    raise InputError(f"No readable training file was found: {capped(reasons)}")
            yield batch
