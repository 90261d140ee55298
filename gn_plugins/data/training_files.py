"""Which files a run trains on. Checkpoints keep this, so that no score takes them for unseen."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from .dataset import Dataset
from .digests import identities


@dataclass
class TrainingFiles:
    """The files of a run, by the keys of ``assign_keys``, which follow their names and labels.

    Attributes:
        trained: The keys of the training files, in their order.
        left_out: The keys of files that are listed for training, but are bad, empty or also in
            the validation data.
        held_out: The key and the name of each file that DATASETS.HOLD_OUT keeps from training.
        held_out_contents: Their digests, by which a later run on more data holds them out too.
        contents: The digests of all files that the weights have seen, also in earlier runs.
        fingerprint: All that a checkpoint before format 3 knows: ``Dataset.fingerprint``.
    """

    trained: list[int] = field(default_factory=list)
    left_out: list[int] = field(default_factory=list)
    held_out: dict[int, str] = field(default_factory=dict)
    contents: set[int] = field(default_factory=set)
    fingerprint: str | None = None
    held_out_contents: set[int] = field(default_factory=set)

    def mark_seen(self, datasets: Sequence[Dataset]) -> None:
        """Sets each record's "seen" to whether it, or a copy of it, was trained on."""
        for dataset in datasets:
            for record, digests in zip(dataset.records, identities(dataset.records), strict=True):
                record["seen"] = not self.contents.isdisjoint(digests)


def contents_of(dataset: Dataset) -> set[int]:
    """Returns the digests by which the dataset's files, and their copies, are known."""
    return set().union(*identities(dataset.records))
