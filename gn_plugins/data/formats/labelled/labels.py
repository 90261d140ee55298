"""Decide whether a list's labels are indices or names, and match them with a model's classes."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal

from ....errors import capped
from ...findings import Findings
from .rows import Row

MAX_CLASSES = 100_000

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


def class_name(text: str) -> str:
    """One spelling for names that look the same."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def plainest(name: str) -> str:
    """The same for names that differ only in case, character width or final punctuation."""
    return unicodedata.normalize("NFKC", name).casefold().rstrip(".,;")


def whole_number(text: str) -> int | None:
    """Reads 12, 012, 12.0 and 1.2e+01. Not 1.000, which may be a thousand, nor the rounded 1.2e+03."""
    if not _DECIMAL.fullmatch(text) or _MAYBE_THOUSANDS.fullmatch(text):
        return None
    value = Decimal(text.replace(",", "."))
    return int(value) if value == int(value) and int(value.as_tuple().exponent) <= 0 else None


def list_classes(rows: Sequence[Row], findings: Findings) -> tuple[list[str], dict[str, int], bool]:
    """The classes, the index of each label as it is written, and whether the labels are numbers."""
    rows_by_label = defaultdict(list)
    for row in rows:
        rows_by_label[row.label].append(row)
    names = {label: class_name(label) for label in rows_by_label}
    numeric = [label for label, name in names.items() if _NUMBERS.fullmatch(name)]

    def refuse(label: str, cause: str) -> None:
        for row in rows_by_label[label]:
            findings.error_at(cause, row.line, label)

    def is_folder_name(label: str) -> bool:
        return all(label in row.path.split("/")[:-1] for row in rows_by_label[label])

    if len(numeric) == len(names):
        indices = {}
        for label, name in names.items():
            index = whole_number(name)
            if index is None or index >= MAX_CLASSES:
                refuse(
                    label,
                    f"a label must be one whole number from 0 to {MAX_CLASSES - 1}, or a class name",
                )
            else:
                indices[label] = index
        findings.require_sound()
        return [str(index) for index in range(max(indices.values()) + 1)], indices, True

    # Among names, a number is a name too only where the file's own folder bears it out.
    if not all(is_folder_name(label) for label in numeric):
        words = [label for label in names if not _NUMBERS.fullmatch(names[label])]
        rarer = min(
            numeric, words, key=lambda labels: sum(len(rows_by_label[label]) for label in labels)
        )
        for label in rarer:
            refuse(label, "labels mix numbers and class names; use one or the other")
    spellings: dict[str, str] = {}
    for label, name in names.items():
        usual = spellings.setdefault(plainest(name), name)
        if name in _EMPTY_CELL_MARKS:
            refuse(label, "a spreadsheet's placeholder for a missing value, not a label")
        elif usual != name and len(name) > 1 and not is_folder_name(label):
            refuse(
                label,
                f"differs from the class {usual!r} only in case, character width or final punctuation",
            )
    findings.require_sound()
    classes = sorted(set(names.values()))
    positions = {name: index for index, name in enumerate(classes)}
    return classes, {label: positions[name] for label, name in names.items()}, False


class ModelClasses:
    """A model's class list, in which to look labels up."""

    def __init__(self, classes: Sequence[str]) -> None:
        self._classes = list(classes)
        self._by_name, self._by_value = defaultdict(list), defaultdict(list)
        for index, name in enumerate(map(class_name, classes)):
            self._by_name[name].append(index)
            if (value := whole_number(name)) is not None:
                self._by_value[value].append(index)
        self._all_numerals = sum(map(len, self._by_value.values())) == len(classes)
        self._summary = f"{len(classes)} classes ({capped(self._classes)})"

    def index_of_name(self, name: str) -> int:
        """Raises LookupError with the cause."""
        value = whole_number(name)
        found = self._by_name.get(name) or (
            self._by_value.get(value) if value is not None else None
        )
        return self._only(found or [])

    def index_of_number(self, number: int) -> int:
        """Raises LookupError with the cause."""
        named = self._by_value.get(number, [])
        if self._all_numerals:
            return self._only(named)
        if number >= len(self._classes):
            raise LookupError(f"label out of range for the model's {self._summary}, counted from 0")
        if named and named != [number]:
            raise LookupError(
                "could be the index of one of the model's classes or the name of another; use class folders"
            )
        return number

    def _only(self, found: list[int]) -> int:
        if not found:
            raise LookupError(f"not among the model's {self._summary}")
        if len(found) > 1:
            raise LookupError("the model has more than one class of this name")
        return found[0]
