"""HMDB51's lists, one for each class and fold. A video is marked 1 to train, 2 to test, or 0."""

import re
from collections import defaultdict
from itertools import chain
from pathlib import Path

from ...errors import InputError, capped
from ..dataset import Dataset
from ..findings import Findings
from .labelled.labels import labelled_dataset, locate_rows
from .source import Source, register_format, text_lines

_LIST = re.compile(r"(.+)_test_split(\d)\.txt")
_MARKS = {"train": "1", "val": "2"}


def _lists(source: Source) -> dict[str, Path]:
    """Returns each class's list, of the first fold that the folder has."""
    by_fold: dict[str, dict[str, Path]] = defaultdict(dict)
    for path in source.entries:
        match = _LIST.fullmatch(path.name)
        if match:
            label, fold = match.groups()
            by_fold[fold][label] = path
    fold = min(by_fold, default="")
    missing = sorted(set(chain(*by_fold.values())) - by_fold[fold].keys())
    if missing:
        raise InputError(
            f"{source.name} has no list of fold {fold} for the classes {capped(missing)}."
        )
    return by_fold[fold]


@register_format(
    lambda source: _lists(source) or "_test_split" in source.path.name, lambda _: _MARKS
)
def read_hmdb(source: Source) -> Dataset:
    lists = _lists(source)
    if not lists:
        raise InputError(
            f"{source.name} is one of HMDB51's lists, which has one class. Give the folder of all."
        )
    listed = []
    findings = Findings(source.name)
    for label, path in lists.items():
        lines = text_lines(path)
        if not lines:
            findings.error("lists that are empty", path.name)
        for line, text in lines:
            name = text[:-1].rstrip()
            mark = text[-1]
            if mark not in "012" or not text[-2:-1].isspace():
                findings.error_at(f"{path.name} needs a video and then 0, 1 or 2", line, text)
            elif mark == _MARKS[source.split]:
                listed.append((line, f"{label}/{name}", label))
    findings.require_sound()
    return labelled_dataset(source, locate_rows(listed, path, source.root), list(lists), "video")
