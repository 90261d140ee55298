"""DataLoaders in which a bad file is reported and never dropped unseen."""

import os
import random
import signal
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from detectron2.data import DatasetFromList
from torch.utils.data import DataLoader, Dataset

from ..errors import UnreadableFile
from .dataset import Record
from .sampling import Draw

Mapper = Callable[[Record], dict[str, Any]]

_MAX_SUBSTITUTES = 100


def seed_everything(seed: int) -> None:
    """detectron2's augmentations draw from numpy, torchvision's from torch, and ours from random."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


class TrainingSamples(Dataset):
    """Maps a Draw to a sample. Another record stands in for an unreadable one, which "failed" names.

    A sample has no "image" if nothing readable was found.
    """

    def __init__(self, records: Sequence[Record], mapper: Mapper) -> None:
        # Kept as bytes, or each forked worker would end up with its own copy of the records.
        self.records = DatasetFromList(list(records), copy=False, serialize=True)
        self.mapper = mapper

    def __getitem__(self, draw: Draw) -> dict[str, Any]:
        index, substitutes = draw.record, random.Random(draw.seed)
        failed: dict[str, str] = {}
        for _ in range(_MAX_SUBSTITUTES):
            record = self.records[index]
            seed_everything(draw.seed)
            try:
                # The model gets another seed than the augmentation, so that their draws are unrelated.
                return self.mapper(record) | {
                    "name": record["name"],
                    "seed": draw.seed + 2**32,
                    "failed": failed,
                }
            except UnreadableFile as error:
                failed[record["name"]] = error.reason
                index = substitutes.randrange(len(self.records))
        return {"failed": failed}


class InferenceSamples(Dataset):
    """Maps a position to its sample, or to ``{"error": reason}``; either way with its "index"."""

    def __init__(self, records: Sequence[Record], mapper: Mapper) -> None:
        kept = ("file_name", "height", "width")
        self.records = [{key: record[key] for key in kept if key in record} for record in records]
        self.mapper = mapper

    def __getitem__(self, index: int) -> dict[str, Any]:
        try:
            return self.mapper(self.records[index]) | {"index": index}
        except UnreadableFile as error:
            return {"index": index, "error": error.reason}


def build_loader(samples: Dataset, batches: Iterable[Any], workers: int) -> DataLoader:
    return DataLoader(
        samples,
        batch_sampler=batches,
        num_workers=min(workers, os.cpu_count() or 1),
        collate_fn=list,
        worker_init_fn=_leave_process_group,
    )


def _leave_process_group(_: int) -> None:
    # Ctrl-C and a scheduler's SIGTERM go to a whole group, but the trainer needs its workers until it
    # has saved. They still end with it: torch's workers watch their parent.
    os.setpgrp()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
