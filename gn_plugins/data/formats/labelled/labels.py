"""Turns rows of a file and a label into a dataset, whatever format they were listed in."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal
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
    source: Source,
    rows: Sequence[Row],
    classes: list[str] | None = None,
    kind: str = "",
    findings: Findings | None = None,
) -> Dataset:
    """Builds a classification dataset, with the model's classes if ``source`` has them.

    Args:
        source: What the rows were read from.
        rows: One for each file. Those that do not exist go into the dataset's ``skipped``.
        classes: The class names, if the format lists them. Otherwise the labels decide.
        kind: The dataset's kind. By default, the files decide between "image" and "video".
        findings: What the reader has found so far, to be reported together with repeated files.
    """
    findings = findings or Findings(source.name)
    first_lines: dict[str, int] = {}
    for row in rows:
        first = first_lines.setdefault(row.path, row.line)
        if first != row.line:
            findings.error_at("listed twice", row.line, f"{row.name}, as on line {first}")
    findings.require_sound()
    if not rows:
        raise InputError(f"{source.name}: lists no files")

    numbered = False
    if classes is None:
        names, numbered = _class_of_each_label(rows, findings)
        rows = [row._replace(label=names[row.label]) for row in rows]
        classes = sorted(set(names.values()))
        if numbered:
            classes = numerals(max(map(int, classes)) + 1)
    indices = {name: index for index, name in enumerate(classes)}
    for row in rows:
        if row.label not in indices:
            findings.error_at("the label is not among the classes", row.line, row.label)
    findings.require_sound()
    kind = kind or _media_kind(rows, findings)

    if source.classes is not None and list(source.classes) != classes:
        classes = list(source.classes)
        indices = _match_to_model(rows, classes, numbered, findings)
        numbered = numbered and classes == numerals(len(classes))
    records = [Record(file_name=row.path, name=row.name, label=indices[row.label]) for row in rows]
    dataset = Dataset(source.name, kind, records, classes, findings, numbered=numbered)
    dataset.set_aside({index: "no such file" for index, row in enumerate(rows) if not row.exists})
    return dataset


def normalize_label(text: str) -> str:
    """Returns one spelling for labels that look the same."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def loose_spelling(name: str) -> str:
    """The same for names that differ only in case, character width or final punctuation."""
    return unicodedata.normalize("NFKC", name).casefold().rstrip(".,;")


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


def _class_of_each_label(rows: Sequence[Row], findings: Findings) -> tuple[dict[str, str], bool]:
    """Returns the class name of each label as it is written, and whether all are indices."""
    rows_by_label = defaultdict(list)
    for row in rows:
        rows_by_label[row.label].append(row)
    names = {label: normalize_label(label) for label in rows_by_label}
    numeric = [label for label, name in names.items() if _NUMBERS.fullmatch(name)]

    def refuse(label: str, cause: str) -> None:
        for row in rows_by_label[label]:
            findings.error_at(cause, row.line, label)

    def is_folder_name(label: str) -> bool:
        return all(label in row.path.split("/")[:-1] for row in rows_by_label[label])

    if len(numeric) == len(names):
        for label in numeric:
            index = whole_number(names[label])
            if index is None or index >= MAX_CLASSES:
                refuse(label, _NOT_AN_INDEX)
            names[label] = str(index)
        findings.require_sound()
        return names, True

    # Among names, a number is a name too only where the file's own folder bears it out.
    if not all(map(is_folder_name, numeric)):
        words = [label for label in names if not _NUMBERS.fullmatch(names[label])]
        rarer = min(numeric, words, key=lambda labels: sum(len(rows_by_label[x]) for x in labels))
        for label in rarer:
            refuse(label, "labels mix numbers and class names; use one or the other")
    spellings: dict[str, str] = {}
    for label, name in names.items():
        usual = spellings.setdefault(loose_spelling(name), name)
        if name in _EMPTY_CELL_MARKS:
            refuse(label, "a spreadsheet's placeholder for a missing value, not a label")
        elif usual != name and len(name) > 1 and not is_folder_name(label):
            refuse(
                label,
                f"differs from the class {usual!r} only in case, character width or "
                "final punctuation",
            )
    findings.require_sound()
    return names, False


def _match_to_model(
    rows: Sequence[Row], classes: list[str], numbered: bool, findings: Findings
) -> dict[str, int]:
    """Returns each label's index among a model's classes, and refuses a label with no sure one.

    Names match by name. Numbers are indices, unless the model's classes are all named by numerals.
    """
    by_name = defaultdict(list)
    by_value = defaultdict(list)
    for index, name in enumerate(map(normalize_label, classes)):
        by_name[name].append(index)
        by_value[whole_number(name)].append(index)
    has_words = bool(by_value.pop(None, None))
    summary = f"the model's {len(classes)} classes ({capped(classes)})"
    first_lines: dict[str, int] = {}
    for row in rows:
        first_lines.setdefault(row.label, row.line)

    indices = {}
    for label, line in first_lines.items():
        found = by_value[whole_number(label)]
        if not numbered:
            found = by_name[label] or found
        if numbered and has_words:
            indices[label] = int(label)
            if indices[label] >= len(classes):
                findings.error_at(f"label out of range for {summary}, counted from 0", line, label)
            elif found not in ([], [indices[label]]):
                findings.error_at(_INDEX_OR_NAME, line, label)
        elif not found:
            findings.error_at(f"not among {summary}", line, label)
        elif len(found) > 1:
            findings.error_at("the model has more than one class of this name", line, label)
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
    findings.require_sound()
    if videos:
        return "video"
    if images or _is_image(next((row.path for row in rows if row.exists), "")):
        return "image"
    return "video"


def _is_image(path: str) -> bool:
    try:
        shown_size(path)
    except UnreadableFile:
        return False
    return True
