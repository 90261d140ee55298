"""UCF101's lists, beside classInd.txt. A video's class is its folder, and numbers count from 1."""

import re
from pathlib import Path

from ...errors import InputError
from ..dataset import Dataset
from ..media import forward_slashes
from .labelled.labels import labelled_dataset, locate_rows
from .source import Source, register_format, text_lines

_INDEX = "classInd.txt"
_LIST_NAME = re.compile(r"(train|test)list\d*\.txt")


def _lists(source: Source) -> dict[str, Path]:
    """Of the folder's three folds, the first. Its test list is what papers validate on."""
    lists = {"train": source.path / "trainlist01.txt", "val": source.path / "testlist01.txt"}
    return {split: path for split, path in lists.items() if _is_list(path) and path.is_file()}


def _is_list(path: Path) -> bool:
    return bool(_LIST_NAME.fullmatch(path.name)) and path.with_name(_INDEX).is_file()


@register_format(lambda source: _lists(source) or _is_list(source.path), _lists)
def read_ucf(source: Source) -> Dataset:
    path = _lists(source).get(source.split, source.path)
    index_file = path.with_name(_INDEX)
    numbers = {}
    for _, text in text_lines(index_file):
        match text.split(maxsplit=1):
            case [number, name] if number.isdecimal():
                numbers[name] = int(number)
            case _:
                raise InputError(f"{index_file} must have a number and a class on each line.")
    listed = []
    for line, text in text_lines(path):
        # The test lists have no numbers.
        name, *stated = re.split(r"\s+(\d+)$", forward_slashes(text))
        folder = name.partition("/")[0]
        if folder not in numbers or (stated and int(stated[0]) != numbers[folder]):
            source.findings.error_at(
                f"in {path.name}, folder and number must be one class of {_INDEX}",
                line,
                text,
            )
        listed.append((line, name, folder))
    return labelled_dataset(source, locate_rows(listed, path, source.root), list(numbers), "video")
