"""DataLoaders in which a bad file is reported and never dropped unseen."""

import os
import random
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import numpy as np
import torch
from detectron2.data import DatasetFromList
from torch.utils.data import DataLoader, Dataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ..errors import UnreadableFile
from ..seeding import seeded
from .records import Record, Sample
from .sampling import Draw
from .synthetic.stream import stream_record

Mapper = Callable[[Record], Sample]

_FORKS = sys.platform == "linux"
_MAX_SUBSTITUTES = 100
# Puts the sample seeds of runs with neighbouring seeds far apart.
_SEED_STRIDE = 2_654_435_761


@contextmanager
def seeded_everywhere(seed: int) -> Iterator[None]:
    """Seeds numpy for detectron2's augmentations, torch for torchvision's, and random for ours.

    Afterwards the generators go on from where they were.
    """
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        with seeded(seed, torch.device("cpu")):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class TrainingSamples(Dataset):
    """Maps a ``Draw`` to a sample, with the augmentation that the draw's seed gives.

    Another record stands in for an unreadable one, which the sample's "failed" names. A sample has
    no "image" if nothing readable was found.

    Args:
        records: What ``Draw.record`` indexes.
        mapper: Turns a record into a sample, or raises ``UnreadableFile``.
    """

    def __init__(self, records: Sequence[Record], mapper: Mapper) -> None:
        self.in_memory = "values" in records[0]
        self.records = records
        if not self.in_memory:
            # Kept as bytes, or each forked worker would end up with its own copy of the records.
            self.records = DatasetFromList(list(records), copy=False, serialize=True)
        self.stream = records[0].get("stream")
        self.mapper = mapper

    def __getitem__(self, draw: Draw) -> Sample:
        if self.in_memory:
            # Nothing can fail or is augmented, and seeding would outlast a small net's step.
            if self.stream is None:
                record = self.records[draw.record]
            else:
                record = stream_record(self.stream, draw.place)
            return self._sample(record, (draw.run_seed * _SEED_STRIDE + draw.place) % 2**32, {})
        index = draw.record
        seed = draw.seed
        substitutes = random.Random(seed)
        failed: dict[str, str] = {}
        for _ in range(_MAX_SUBSTITUTES):
            record = self.records[index]
            try:
                with seeded_everywhere(seed):
                    return self._sample(record, seed, failed)
            except UnreadableFile as error:
                failed[record["name"]] = error.reason
                index = substitutes.randrange(len(self.records))
        return {"failed": failed}

    def _sample(self, record: Record, seed: int, failed: dict[str, str]) -> Sample:
        # The model gets another seed than the augmentation, so that their draws are unrelated.
        return {
            **self.mapper(record),
            "name": record["name"],
            "seed": seed + 2**32,
            "failed": failed,
        }


class InferenceSamples(Dataset):
    """Maps a position to its sample, or to ``{"error": reason}``; either way with its "index".

    Args:
        records: The files. Their labels never reach the mapper.
        mapper: Turns a record into a sample, or raises ``UnreadableFile``.
    """

    def __init__(self, records: Sequence[Record], mapper: Mapper) -> None:
        kept = ("file_name", "image_id", "height", "width", "values")
        self.records: list[Record] = []
        for record in records:
            inputs = {key: value for key, value in record.items() if key in kept}
            self.records.append(cast(Record, inputs))
        self.mapper = mapper

    def __getitem__(self, index: int) -> Sample:
        record = self.records[index]
        known: Sample = {"index": index, "file_name": record["file_name"]}
        known["image_id"] = record.get("image_id", index)  # For detectron2's evaluators.
        try:
            return self.mapper(record) | known
        except UnreadableFile as error:
            return known | {"error": error.reason}


class _Loader(DataLoader):
    """Shields its workers from Ctrl-C and SIGTERM, since the trainer needs them to save."""

    def __iter__(self) -> _BaseDataLoaderIter:
        # The workers inherit this from their first moment, and so do the threads that they start.
        blocked = {signal.SIGINT, signal.SIGTERM} if _FORKS else ()
        before = signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
        try:
            return super().__iter__()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


def build_loader(
    samples: Dataset, batches: Iterable[list], workers: int, for_gpu: bool
) -> DataLoader:
    """Returns a loader that yields each batch as a list of samples.

    Args:
        samples: ``TrainingSamples`` or ``InferenceSamples``.
        batches: The keys into ``samples`` of each batch.
        workers: The number of worker processes, of which at most one for each CPU is started.
        for_gpu: Whether the samples are going to a GPU, so that their memory is pinned.
    """
    return _Loader(
        samples,
        batch_sampler=batches,
        num_workers=min(workers, os.cpu_count() or 1),
        collate_fn=list,
        generator=torch.Generator(),  # Or it would draw from the caller's.
        # Without workers, pinning would not run alongside the model.
        pin_memory=for_gpu and workers > 0,
        worker_init_fn=_start_worker,
        # A process that was itself spawned would spawn them, which takes seconds.
        multiprocessing_context="fork" if workers and _FORKS else None,
    )


def _start_worker(_: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if _FORKS:
        threading.Thread(target=_exit_on_parents_sigterm, daemon=True).start()


def _exit_on_parents_sigterm() -> None:
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
        pass
    os._exit(0)
