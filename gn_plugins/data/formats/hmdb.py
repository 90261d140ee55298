"""HMDB51's lists, one for each class and fold. 1 marks a video to train on, 2 one to test, and 0 neither."""

import re
from pathlib import Path

from ...errors import InputError, capped
from ..dataset import Dataset
from ..findings import Findings
from .labelled.reader import named_dataset
from .labelled.rows import located_rows
from .source import Source, register_format, text_lines

_LIST = re.compile(r"(.+)_test_split(\d)\.txt")
_MARKS = {"train": "1", "val": "2"}


def _lists(source: Source) -> dict[str, Path]:
    """Returns each class's list, of the first fold that the folder has."""
    found = {path: match for path in source.entries if (match := _LIST.fullmatch(path.name))}
    fold = min((match[2] for match in found.values()), default="")
    lists = {match[1]: path for path, match in found.items() if match[2] == fold}
    if missing := sorted({match[1] for match in found.values()} - lists.keys()):
        raise InputError(
            f"{source.name} has no list of fold {fold} for the classes {capped(missing)}."
        )
    return lists


@register_format(
    lambda source: bool(_lists(source)) or "_test_split" in source.path.name, lambda _: _MARKS
)
def read_hmdb(source: Source) -> Dataset:
    if not (lists := _lists(source)):
        raise InputError(
            f"{source.name} is one of HMDB51's lists, which has one class. Give the folder of all."
        )
    listed = []
    findings = Findings(source.name)
    for label, path in lists.items():
        if not (lines := text_lines(path)):
            findings.error("lists that are empty", path.name)
        for line, text in lines:
            name, mark = text[:-1].rstrip(), text[-1]
            if mark not in "012" or not text[-2:-1].isspace():
                findings.error_at(f"{path.name} needs a video and then 0, 1 or 2", line, text)
            elif mark == _MARKS[source.split]:
                listed.append((line, f"{label}/{name}", label))
    findings.require_sound()
    return named_dataset(source, located_rows(listed, path, source.root), list(lists), "video")
