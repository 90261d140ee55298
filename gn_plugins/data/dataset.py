"""A dataset as training, evaluation and checking all see it."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..errors import InputError, capped
from .findings import Findings
from .records import Annotation, Record

KIND_NAMES = {
    "coco": "COCO annotations",
    "image": "labelled images",
    "video": "labelled videos",
    "vector": "a table of vectors",
    "segments": "masks of classes or segments",
}


@dataclass
class Dataset:
    """A dataset as a reader returns it.

    Attributes:
        source: The path or name that it was read from.
        kind: Such as ``"coco"`` for annotated objects, ``"image"`` or ``"video"``.
        records: A dict for each file, with ``file_name``, ``name``, and ``label`` or
            ``annotations``.
        classes: The class names, in the order of the labels.
        findings: The errors and notes from reading it.
    """

    source: str
    kind: str
    records: list[Record]
    classes: list[str]
    findings: Findings
    # The COCO file's own id of each class; None for a class of the model that the file lacks.
    category_ids: list[Any] = field(default_factory=list)
    # The labels were indexes, so the classes are only their numerals.
    numbered: bool = False
    # (name, reason) of each file that was listed but is not among the records.
    skipped: list[tuple[str, str]] = field(default_factory=list)
    # What to give for the "val" and the "test" split, if this is an export's train split.
    other_splits: dict[str, str] = field(default_factory=dict)
    # The annotation files in the given folder that no reader used.
    unused: list[str] = field(default_factory=list)
    # Images that nobody has labelled. They can be predicted, but not trained on or scored.
    unlabelled: list[Record] = field(default_factory=list)
    # False if the records are such images, which are predicted in place of being scored.
    is_scored: bool = True
    # A table's names for its values, if it has a header.
    columns: list[str] = field(default_factory=list)
    # The names of an object's keypoints.
    keypoints: list[str] = field(default_factory=list)
    # Of a panoptic dataset: the classes whose objects can be counted.
    things: list[str] = field(default_factory=list)

    @property
    def in_memory(self) -> bool:
        """Whether the records hold their own values, and name no files."""
        return bool(self.records) and "values" in self.records[0]

    def values(self) -> np.ndarray:
        """Returns the values of a dataset that is in memory, as (records, ...)."""
        return np.stack([record["values"] for record in self.records])

    def split(self, share: float) -> tuple["Dataset", "Dataset"]:
        """Holds out a part of each class, the same every time. No class is emptied.

        Args:
            share: The part to hold out, from 0 to 1, of the records that are new to the weights.

        Returns:
            What remains, and what is held out.
        """
        members = defaultdict(list)
        held = set()
        for position in np.random.default_rng(0).permutation(len(self.records)).tolist():
            record = self.records[position]
            if record.get("held_out"):
                held.add(position)
            elif not record.get("seen"):
                members[record["label"]].append(position)
        for group in members.values():
            held.update(group[: min(round(share * len(group)), len(group) - 1)])
        return self.parted(held)

    def parted(self, held: Collection[int]) -> tuple["Dataset", "Dataset"]:
        """Returns the dataset without the records at the positions ``held``, and with only them."""
        rest = [record for position, record in enumerate(self.records) if position not in held]
        part = [self.records[position] for position in sorted(held)]
        return replace(self, records=rest), replace(self, records=part, skipped=[])

    def set_aside(self, reasons: dict[int, str]) -> None:
        """Moves records to ``skipped``, given the reason for each one's position."""
        for index in sorted(reasons):
            self.skipped.append((self.records[index]["name"], reasons[index]))
        self.records = [record for index, record in enumerate(self.records) if index not in reasons]

    def require_all_used(self) -> None:
        """Raises ``InputError`` if a part of the given folder's annotations was not read."""
        if self.unused:
            raise InputError(
                f"{self.source} has {len(self.unused)} annotation files that would not be used, "
                "since they are in another format or in none of its splits: "
                f"{capped(self.unused, 10)}. Move them out of the folder, or give the data.yaml, "
                "JSON file or subfolder that you want. To train or evaluate without them, add "
                "--skip-bad."
            )

    def has_masks(self) -> bool:
        """Whether any object that is no crowd has a mask."""
        return any("segmentation" in item and not item["iscrowd"] for item in self.objects())

    def objects(self) -> list[Annotation]:
        """Returns the annotations of all records."""
        return [item for record in self.records for item in record.get("annotations", ())]

    def fingerprint(self) -> str:
        """Returns a hash of the files' names, order and labels, which holds when the data moves."""
        digest = hashlib.sha256()
        for record in self.records:
            digest.update(listing(record))
        return digest.hexdigest()


def joined(datasets: Sequence[Dataset]) -> Dataset:
    """Returns datasets of the same classes as one, which shares their records."""
    records = [record for dataset in datasets for record in dataset.records]
    unlabelled = [record for dataset in datasets for record in dataset.unlabelled]
    return replace(datasets[0], records=records, unlabelled=unlabelled)


def listing(record: Record) -> bytes:
    """A record's name and labels, without its folder."""
    objects = [(item["category_id"], item["bbox"]) for item in record.get("annotations", ())]
    text = json.dumps([record["file_name"].rpartition("/")[2], record.get("label"), objects])
    if "values" in record:
        return text.encode() + record["values"].tobytes()
    return text.encode()
