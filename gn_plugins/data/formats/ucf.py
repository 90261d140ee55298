"""UCF101's lists, beside their classInd.txt. A video's class is its folder, and the numbers count from 1."""

import re
from pathlib import Path

from ...errors import InputError
from ..dataset import Dataset
from ..findings import Findings
from .labelled.reader import named_dataset
from .labelled.rows import located_rows
from .source import Source, register_format, text_lines

_INDEX = "classInd.txt"


def _lists(source: Source) -> dict[str, Path]:
    """Of the folder's three folds, the first. Its test list is what papers validate on."""
    lists = {"train": source.path / "trainlist01.txt", "val": source.path / "testlist01.txt"}
    return {
        split: path
        for split, path in lists.items()
        if path.is_file() and path.with_name(_INDEX).is_file()
    }


def _recognises(source: Source) -> bool:
    return bool(
        _lists(source)
        or (
            re.fullmatch(r"(train|test)list\d*\.txt", source.path.name)
            and source.path.with_name(_INDEX).is_file()
        )
    )


@register_format(_recognises, _lists)
def read_ucf(source: Source) -> Dataset:
    path = _lists(source).get(source.split, source.path)
    index = [line.split(maxsplit=1) for _, line in text_lines(path.with_name(_INDEX))]
    if not all(len(pair) == 2 and pair[0].isdecimal() for pair in index):
        raise InputError(f"{path.with_name(_INDEX)} must have a number and a class on each line.")
    numbers, findings, listed = {name: int(number) for number, name in index}, Findings(path), []
    for line, text in text_lines(path):
        name, number = re.fullmatch(r"(.*?)(?:\s+(\d+))?", text.replace("\\", "/")).groups()  # type: ignore[union-attr]
        folder = name.partition("/")[0]
        if folder not in numbers or int(number or numbers[folder]) != numbers[folder]:
            findings.error_at(
                f"the folder and the number must be one class of {_INDEX}", line, text
            )
        listed.append((line, name, folder))
    findings.require_sound()
    return named_dataset(source, located_rows(listed, path, source.root), list(numbers), "video")
