"""Finds files that are listed more than once, with other labels each time."""

from collections import defaultdict

import numpy as np

from .dataset import Dataset
from .digests import content_digests
from .records import Record

# Two formats may round the same box differently.
_SAME_BOX_PIXELS = 2


def find_conflicts(dataset: Dataset) -> list[list[Record]]:
    """Returns the records of each such file."""
    if dataset.in_memory:  # Rows may well share their values.
        return []
    by_content = defaultdict(list)
    for record, content in zip(dataset.records, content_digests(dataset), strict=True):
        by_content[content].append(record)
    return [
        [first, *others]
        for first, *others in by_content.values()
        if not all(_covers(first, other) and _covers(other, first) for other in others)
    ]


def _covers(record: Record, other: Record) -> bool:
    """Whether ``record`` has every label that ``other`` has."""
    if any(record.get(key) != other.get(key) for key in ("label", "labels_digest")):
        return False
    boxes = defaultdict(list)
    for item in record.get("annotations", ()):
        boxes[item["category_id"]].append(item["bbox"])
    for item in other.get("annotations", ()):
        gaps = np.abs(np.reshape(boxes[item["category_id"]], (-1, 4)) - item["bbox"])
        if not (gaps <= _SAME_BOX_PIXELS).all(axis=1).any():
            return False
    return True
