"""Which files a run trains on. Its checkpoints remember, so that no score takes them for unseen."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..data.dataset import Dataset
from ..data.digests import identities
from ..errors import InputError, capped
from ..tasks import Task

logger = logging.getLogger(__name__)

NEW_RUN_REMEDY = (
    "Repeat the run's own command, or give its checkpoint as --weights and another --out."
)
OTHER_DATA = (
    f"The training data (DATASETS.TRAIN) has other files or labels than before. {NEW_RUN_REMEDY}"
)


@dataclass
class TrainingFiles:
    """Keys are those of ``assign_keys``. They follow a file's name and labels, and ``contents`` its bytes."""

    trained: list[int] = field(default_factory=list)
    # Listed for training, but bad, empty or among the validation files.
    left_out: list[int] = field(default_factory=list)
    # With each one's name.
    held_out: dict[int, str] = field(default_factory=dict)
    # Also of what the run's first weights were trained on.
    contents: Collection[int] = ()

    @classmethod
    def of(cls, saved: Mapping[str, Any] | None) -> "TrainingFiles | None":
        if saved is None:
            return None
        lists = {name: saved[name].tolist() for name in ("trained", "left_out", "contents")}
        return cls(held_out=dict(saved["held_out"]), **lists)

    def state(self) -> dict[str, Any]:
        lists = {
            "trained": self.trained,
            "left_out": self.left_out,
            "contents": sorted(self.contents),
        }
        tensors = {name: torch.tensor(values, dtype=torch.int64) for name, values in lists.items()}
        return tensors | {"held_out": self.held_out}

    def mark_seen(self, datasets: Sequence[Dataset]) -> None:
        known = set(self.contents)
        for dataset in datasets:
            for record, digests in zip(dataset.records, identities(dataset.records), strict=True):
                record["seen"] = not known.isdisjoint(digests)


def contents_of(dataset: Dataset) -> set[int]:
    """Returns the digests by which the dataset's files, and their copies, are known."""
    return set().union(*identities(dataset.records))


def without_validation_files(task: Task, train: Dataset, validation: Sequence[Dataset]) -> Dataset:
    """A validation set that would leave nothing to train on is passed over."""
    for dataset in validation:
        scored = contents_of(dataset)
        places = {place for place, own in enumerate(identities(train.records)) if own & scored}
        if not places:
            continue
        kept, copies = train.parted(places)
        if not task.learnable(kept.records):
            logger.warning(
                f"{dataset.source} has all the training files, so its score is a training score."
            )
            continue
        shared = [record["name"] for record in copies.records]
        logger.warning(
            f"Leaving out {len(shared)} training files that are also in the validation data: {capped(shared)}"
        )
        train = kept
    return train


def as_before(
    train: Dataset, listed: Collection[int], before: TrainingFiles, skip_bad: bool
) -> Dataset:
    """For a resumed run: its own files in its own order. ``listed`` are the keys that the data has now."""
    if not {*before.trained, *before.left_out}.issuperset(listed):
        raise InputError(OTHER_DATA)
    by_key = {record["key"]: record for record in train.records}
    records = [by_key[key] for key in before.trained if key in by_key]
    # Release 0.3.0 took images that have no labels for background.
    unlabelled = {record["key"] for record in train.unlabelled}.intersection(before.trained)
    if lost := len(before.trained) - len(records) - len(unlabelled):
        message = f"{lost} of the run's {len(before.trained)} training files are gone or unreadable"
        if not skip_bad or not records:
            raise InputError(f"{message}. Put them back{', or add --skip-bad' if records else ''}.")
        logger.warning(f"{message}, so the run continues without them.")
    return replace(train, records=records)
