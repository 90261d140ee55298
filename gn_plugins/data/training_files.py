"""Which files a run trains on. Checkpoints keep this, so that no score takes them for unseen."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from .dataset import Dataset
from .digests import digest, format_3_identities, identities
from .records import Record


@dataclass
class TrainingFiles:
    """The files of a run, by the keys of ``assign_keys``, which follow their names and labels.

    Attributes:
        trained: The key of each training file, in their order, and its ``version_of``. That is 0
            in a checkpoint before format 4.
        left_out: The keys of files that are listed for training, but are bad, empty, labelled in
            two ways or also in the validation data.
        held_out: The key and the name of each file that DATASETS.HOLD_OUT keeps from training.
        held_out_contents: Their digests, by which a later run on more data holds them out too.
        contents: The digests of all files that the weights have seen, also in earlier runs.
            Those from a checkpoint of format 3 are of another kind, and negative.
        fingerprint: All that a checkpoint before format 3 knows: ``Dataset.fingerprint``.
    """

    trained: dict[int, int] = field(default_factory=dict)
    left_out: list[int] = field(default_factory=list)
    held_out: dict[int, str] = field(default_factory=dict)
    contents: set[int] = field(default_factory=set)
    fingerprint: str | None = None
    held_out_contents: set[int] = field(default_factory=set)

    def mark(self, datasets: Sequence[Dataset]) -> None:
        """Sets each record's "seen" and "held_out" to what became of it, or of a copy of it."""
        identify = identities
        if min(self.contents, default=0) < 0:
            identify = format_3_identities
        # Checkpoints of 0.3.0 know their held-out files only by name.
        names = set() if self.held_out_contents else set(self.held_out.values())
        for dataset in datasets:
            for record, digests in zip(dataset.records, identify(dataset), strict=True):
                record["seen"] = not self.contents.isdisjoint(digests)
                was_held_out = digests & self.held_out_contents or record["name"] in names
                record["held_out"] = bool(was_held_out) and not record["seen"]

    def has_changed(self, record: Record) -> bool:
        """Whether a training file, which ``mark`` has seen, is another than when the run began."""
        if version := self.trained[record["key"]]:
            return version != version_of(record)
        return not record["seen"]


def version_of(record: Record) -> int:
    """Returns a digest of the contents of a record's file, and of its label image if it has one."""
    return digest(f"{record['digest']} {record.get('labels_digest')}".encode())


def contents_of(dataset: Dataset) -> set[int]:
    """Returns the digests by which the dataset's files, and their copies, are known."""
    return set().union(*identities(dataset))
