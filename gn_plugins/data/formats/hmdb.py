"""HMDB51's lists, one for each class and fold. A video is marked 1 to train, 2 to test, or 0."""

import re

from ...errors import InputError
from ..dataset import Dataset
from .labelled.labels import labelled_dataset, locate_rows
from .source import Source, register_format, text_lines

_LIST = re.compile(r"(.+)_test_split(\d)\.txt")
_LINE = re.compile(r"(.*\S)\s+([012])")
_MARKS = {"train": "1", "val": "2"}


def _lists(source: Source) -> list[re.Match[str]]:
    """Returns the class and the fold of each list in a folder."""
    return list(filter(None, (_LIST.fullmatch(path.name) for path in source.entries)))


@register_format(
    lambda source: _lists(source) or "_test_split" in source.path.name, lambda _: _MARKS
)
def read_hmdb(source: Source) -> Dataset:
    """Reads the first fold that the folder has."""
    lists = _lists(source)
    if not lists:
        raise InputError(
            f"{source.name} is one of HMDB51's lists, which has one class. Give the folder of all."
        )
    classes = list(dict.fromkeys(match[1] for match in lists))
    fold = min(match[2] for match in lists)
    listed = []
    for label in classes:
        path = source.path / f"{label}_test_split{fold}.txt"
        lines = text_lines(path) if path.is_file() else []
        if not lines:
            source.findings.error("lists that are missing or empty", path.name)
        for line, text in lines:
            match = _LINE.fullmatch(text)
            if not match:
                source.findings.error_at(f"{path.name} needs a video and 0, 1 or 2", line, text)
            elif match[2] == _MARKS[source.split]:
                listed.append((line, f"{label}/{match[1]}", label))
    return labelled_dataset(source, locate_rows(listed, path, source.root), classes, "video")
