"""DataLoaders in which a bad file is reported and never dropped unseen."""

import os
import random
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from detectron2.data import DatasetFromList
from torch.utils.data import DataLoader, Dataset

from ..errors import UnreadableFile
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
    """detectron2's augmentations draw from numpy, torchvision's from torch, and ours from random.

    Afterwards the generators go on from where they were.
    """
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(
        seed
    )  # torch.manual_seed visits every device, at 50 times the cost.
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


class TrainingSamples(Dataset):
    """Maps a Draw to a sample. Another record stands in for an unreadable one, which "failed" names.

    A sample has no "image" if nothing readable was found.
    """

    def __init__(self, records: Sequence[Record], mapper: Mapper) -> None:
        self.in_memory = bool(records) and "values" in records[0]
        # Kept as bytes, or each forked worker would end up with its own copy of the records.
        self.records = (
            records
            if self.in_memory
            else DatasetFromList(list(records), copy=False, serialize=True)
        )
        self.stream = records[0].get("stream") if records else None
        self.mapper = mapper

    def __getitem__(self, draw: Draw) -> Sample:
        if (
            self.in_memory
        ):  # Nothing can fail or is augmented, and seeding would outlast a small net's step.
            record = (
                self.records[draw.record]
                if self.stream is None
                else stream_record(self.stream, draw.place)
            )
            return self._sample(record, (draw.run_seed * _SEED_STRIDE + draw.place) % 2**32, {})
        index, seed = draw.record, draw.seed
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
    """Maps a position to its sample, or to ``{"error": reason}``; either way with its "index"."""

    def __init__(self, records: Sequence[Record], mapper: Mapper) -> None:
        kept = ("file_name", "height", "width", "values")
        self.records: list[Any] = [
            {key: value for key, value in r.items() if key in kept} for r in records
        ]
        self.mapper = mapper

    def __getitem__(self, index: int) -> Sample:
        try:
            return {**self.mapper(self.records[index]), "index": index}
        except UnreadableFile as error:
            return {"index": index, "error": error.reason}


class _Loader(DataLoader):
    """Ctrl-C and a scheduler's SIGTERM reach every process, but the trainer needs its workers to save."""

    def __iter__(self) -> Any:
        # The workers inherit this from their first moment, and so does every thread that they start.
        before = signal.pthread_sigmask(
            signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM} if _FORKS else ()
        )
        try:
            return super().__iter__()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


def build_loader(
    samples: Dataset, batches: Iterable[Any], workers: int, device: torch.device
) -> DataLoader:
    return _Loader(
        samples,
        batch_sampler=batches,
        num_workers=min(workers, os.cpu_count() or 1),
        collate_fn=list,
        generator=torch.Generator(),  # Or it would draw from the caller's.
        pin_memory=device.type == "cuda"
        and workers > 0,  # Without workers it would not run alongside.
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
