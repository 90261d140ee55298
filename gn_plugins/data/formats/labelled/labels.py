"""Turns rows of a file and a label into a dataset, whatever format they were listed in."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from decimal import Decimal
from functools import lru_cache
from itertools import filterfalse
from pathlib import Path
from typing import NamedTuple

from ....errors import InputError, UnreadableFile, capped
from ...dataset import Dataset
from ...findings import Findings
from ...image import shown_size
from ...media import IMAGE_SUFFIXES, VIDEO_SUFFIXES, locate, suffix_of
from ...records import Record
from ..source import Source

MAX_CLASSES = 100_000
_NOT_AN_INDEX = f"a label must be one whole number from 0 to {MAX_CLASSES - 1}, or a class name"
_INDEX_OR_NAME = (
    "could be the index of one of the model's classes or the name of another; use class folders"
)
_MIXED = "labels mix numbers and class names; use one or the other"
_PLACEHOLDER = "a spreadsheet's placeholder for a missing value, not a label"

_DECIMAL = re.compile(r"\+?\d{1,18}(?:[.,]\d{1,18})?(?:[eE]\+?\d\d)?")
_MAYBE_THOUSANDS = re.compile(r"\+?[1-9]\d{0,2}[.,]\d{3}")
_NUMBERS = re.compile(r"[-+\u2212]?[.,]?\d[-+\d\s.,;|']*(?:[eE][-+]?\d+)?")
_EMPTY_CELL_MARKS = {
    "",
    "NaN",
    "nan",
    "NA",
    "N/A",
    "NULL",
    "#N/A",
    "#REF!",
    "#NAME?",
    "#VALUE!",
    "#DIV/0!",
}


class Row(NamedTuple):
    """A file and its label, as a list or a class folder gives them."""

    line: int  # 0 in a folder
    name: str
    path: str
    exists: bool
    label: str


def locate_rows(listed: Sequence[tuple[int, str, str]], file: Path, root: Path | None) -> list[Row]:
    """Finds the files of a list on disk.

    Args:
        listed: The line, name and label of each file.
        file: The list. Without ``root``, the files may be in any one folder near it.
        root: The folder that the names start from, if the user gave one.
    """
    if root is None:
        nearby = {file.parent, *file.parent.glob("*/"), *file.parent.parent.glob("*/")}
        matching = [
            folder
            for folder in nearby
            if any(locate(str(folder), name)[1] for _, name, _ in listed[:5])
        ]
        # Two folders with the same names, such as a resized copy, are for the user to choose from.
        root = matching[0] if len(matching) == 1 else file.parent
    return [Row(line, name, *locate(str(root), name), label) for line, name, label in listed]


def labelled_dataset(
    source: Source, rows: Sequence[Row], classes: Sequence[str] | None = None, kind: str = ""
) -> Dataset:
    """Builds a classification dataset, with the model's classes if ``source`` has them.

    Args:
        source: What the rows were read from. Any error among its findings is raised.
        rows: One for each file. Those that do not exist go into the dataset's ``skipped``.
        classes: The class names, if the format lists them. Otherwise the labels decide.
        kind: The dataset's kind. By default, the files decide between "image" and "video".
    """
    findings = source.findings
    first_lines: dict[str, int] = {}
    for row in rows:
        first = first_lines.setdefault(row.path, row.line)
        if first != row.line:
            findings.error_at("listed twice", row.line, f"{row.name}, as on line {first}")
    findings.require_sound()
    if not rows:
        raise InputError(f"{source.name}: lists no files")

    rows = [row._replace(label=normalize_label(row.label)) for row in rows]
    numbered = classes is None and all(map(_has_number, rows))
    if numbered:
        classes = _numbered_classes(rows, findings)
    elif classes is None:
        classes = _named_classes(rows, findings)
    kind = kind or _media_kind(rows, findings)
    findings.require_sound()

    owner = "dataset"
    if source.classes is not None:
        owner = "model"
        classes = source.classes
    indices = _match_labels(rows, classes, owner, numbered, findings)
    numbered = numbered and list(classes) == numerals(len(classes))
    records = [Record(file_name=row.path, name=row.name, label=indices[row.label]) for row in rows]
    dataset = Dataset(source.name, kind, records, list(classes), findings, numbered=numbered)
    dataset.set_aside({index: "no such file" for index, row in enumerate(rows) if not row.exists})
    return dataset


def normalize_label(text: str) -> str:
    """Returns one spelling for labels that look the same."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def near_duplicates(names: Iterable[str]) -> dict[str, str]:
    """Maps each name to an earlier one that differs only in case, width or final punctuation."""
    spellings: dict[str, str] = {}
    found = {}
    for name in dict.fromkeys(names):
        loose = unicodedata.normalize("NFKC", name).casefold().rstrip(".,;")
        if spellings.setdefault(loose, name) != name and len(name) > 1:
            found[name] = spellings[loose]
    return found


@lru_cache(MAX_CLASSES)
def whole_number(text: str) -> int | None:
    """Reads 12, 012, 12.0 and 1.2e+01.

    Returns None for all else, such as 1.000, which may be a thousand, and the rounded 1.2e+03.
    """
    if not _DECIMAL.fullmatch(text) or _MAYBE_THOUSANDS.fullmatch(text):
        return None
    value = Decimal(text.replace(",", "."))
    if value == int(value) and int(value.as_tuple().exponent) <= 0:
        return int(value)
    return None


def numerals(count: int) -> list[str]:
    return [str(index) for index in range(count)]


def _has_number(row: Row) -> bool:
    return bool(_NUMBERS.fullmatch(row.label))


def _is_in_its_folder(row: Row) -> bool:
    return f"/{row.label}/" in row.path


def _numbered_classes(rows: Sequence[Row], findings: Findings) -> list[str]:
    highest = 0
    for row in rows:
        index = whole_number(row.label)
        if index is None or index >= MAX_CLASSES:
            findings.error_at(_NOT_AN_INDEX, row.line, row.label)
        else:
            highest = max(highest, index)
    return numerals(highest + 1)


def _named_classes(rows: Sequence[Row], findings: Findings) -> list[str]:
    # Among names, a number is a name too only where the file's own folder bears it out.
    numbers = list(filter(_has_number, rows))
    if not all(map(_is_in_its_folder, numbers)):
        words = list(filterfalse(_has_number, rows))
        for row in min(numbers, words, key=len):
            findings.error_at(_MIXED, row.line, row.label)
    misspelt = near_duplicates(row.label for row in rows)
    for row in rows:
        if row.label in _EMPTY_CELL_MARKS:
            findings.error_at(_PLACEHOLDER, row.line, row.label)
        elif row.label in misspelt and not _is_in_its_folder(row):
            findings.error_at(
                f"differs from the class {misspelt[row.label]!r} only in case, character width or "
                "final punctuation",
                row.line,
                row.label,
            )
    return sorted({row.label for row in rows})


def _match_labels(
    rows: Sequence[Row], classes: Sequence[str], owner: str, numbered: bool, findings: Findings
) -> dict[str, int]:
    """Returns each label's index among the owner's classes, and refuses a label with no sure one.

    Names match by name. Numbers are indices, unless the classes are all named by numerals.
    """
    by_name = defaultdict(list)
    by_value = defaultdict(list)
    for index, name in enumerate(map(normalize_label, classes)):
        by_name[name].append(index)
        by_value[whole_number(name)].append(index)
    has_words = by_value.pop(None, None)
    summary = f"the {owner}'s {len(classes)} classes ({capped(classes)})"
    first_lines: dict[str, int] = {}
    for row in rows:
        first_lines.setdefault(row.label, row.line)

    indices = {}
    for label, line in first_lines.items():
        number = whole_number(label)
        found = by_value[number]
        if not numbered:
            found = by_name[label] or found
        if numbered and has_words and number is not None:
            indices[label] = number
            if number >= len(classes):
                findings.error_at(f"label out of range for {summary}, counted from 0", line, label)
            elif found not in ([], [number]):
                findings.error_at(_INDEX_OR_NAME, line, label)
        elif not found:
            findings.error_at(f"not among {summary}", line, label)
        elif len(found) > 1:
            findings.error_at(f"the {owner} has more than one class of this name", line, label)
        else:
            indices[label] = found[0]
    findings.require_sound()
    return indices


def _media_kind(rows: Sequence[Row], findings: Findings) -> str:
    images = [row for row in rows if suffix_of(row.path) in IMAGE_SUFFIXES]
    videos = [row for row in rows if suffix_of(row.path) in VIDEO_SUFFIXES]
    cause = f"mixes images ({len(images)}) and videos ({len(videos)}); the less common files are"
    for row in min(images, videos, key=len):
        findings.error_at(cause, row.line, row.name)
    if videos:
        return "video"
    if not images:  # The files have no extensions, or are folders of frames.
        try:
            shown_size(next((row.path for row in rows if row.exists), ""))
        except UnreadableFile:
            return "video"
    return "image"
