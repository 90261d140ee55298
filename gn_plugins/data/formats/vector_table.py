"""Reads a table of vectors: CSV, perhaps gzipped, with numbers and then a label on each row."""

import csv
import gzip
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path

import numpy as np

from ...errors import InputError
from ..dataset import Dataset
from ..findings import Findings
from ..media import names_a_file
from ..records import Record
from .delimiter import find_delimiter
from .labelled.labels import list_classes
from .labelled.reader import LabelledFiles
from .labelled.rows import Row
from .labelled.table import KINETICS_COLUMN, LABEL_COLUMNS, PATH_COLUMNS
from .source import Source, register_format

MAX_VALUES = 250_000_000
MAX_LINE_LENGTH = 5_000_000

_SAMPLE_LINES = 20
_USUAL_SHARE = 0.9
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_ROW_NUMBER_COLUMNS = ("", "id", "index", "unnamed0")
_Line = tuple[int, list[str]]


def is_vector_table(path: Path, root: Path | None) -> bool:
    """Whether one of the first rows is a label and two or more numbers, and none looks like a list's."""
    if path.suffix.lower() == ".gz":
        return True
    if not path.is_file():
        return False
    with suppress(InputError):  # The list reader says what is wrong with it.
        rows = [cells for _, cells in _first_lines(path, _delimiter(path))]
        ends = [cell for cells in rows for cell in (cells[0], cells[-1])]
        headings = {_plain(cell) for cells in rows if not _holds_a_vector(cells) for cell in cells}
        return (
            any(_holds_a_vector(cells) for cells in rows)
            and not any(
                names_a_file(str(root or path.parent), cell)
                for cell in ends
                if cell and _is_text(cell)
            )
            and not (PATH_COLUMNS | {KINETICS_COLUMN}) & headings
        )
    return False


@register_format(lambda source: is_vector_table(source.path, source.root))
def read_vector_table(source: Source) -> Dataset:
    path, classes = source.path, source.classes
    delimiter, findings = _delimiter(path), Findings(str(path))
    start, header = _start_and_header(path, delimiter)
    label_column, first_column = _columns(path, header)
    if first_column:
        findings.note("a column of row numbers: left out", header[0])
    rows: list[Row] = []
    vectors = []
    width = len(header)
    for number, cells in _lines(path, delimiter):
        if number < start or cells == header:
            continue
        width = width or len(cells)
        if len(cells) != width:
            findings.error_at(
                f"needs {width} cells, like the first row", number, f"{len(cells)} cells"
            )
            continue
        if (len(rows) + 1) * width > MAX_VALUES:
            raise InputError(f"{path} has more than the limit of {MAX_VALUES:,} values.")
        rows.append(Row(number, f"{path.name} line {number}", "", True, cells.pop(label_column)))
        vectors.append(_vector(cells[first_column:], delimiter, number, findings))
    findings.require_sound()
    if not header:
        _require_labels_last(path, rows)

    names, indices, numbered = list_classes(rows, findings)
    labelled = LabelledFiles(
        path, "image", [], [], [indices[row.label] for row in rows], names, numbered, []
    )
    labelled.first_lines = {indices[row.label]: row.line for row in reversed(rows)}
    if classes is not None:
        labelled = labelled.with_classes(classes)
    records = [
        Record(file_name=row.name, name=row.name, label=label, values=vector)
        for row, label, vector in zip(rows, labelled.labels, vectors, strict=True)
    ]
    columns = [name for column, name in enumerate(header) if column != label_column % width][
        first_column:
    ]
    return Dataset(
        str(path),
        "vector",
        records,
        labelled.classes,
        findings,
        numbered=labelled.numbered,
        columns=columns,
    )


def _require_labels_last(path: Path, rows: list[Row]) -> None:
    """Where a table of pictures has its labels first, a corner pixel would pass for them."""
    ((label, count),) = Counter(row.label for row in rows).most_common(1)
    if count > max(_USUAL_SHARE * len(rows), 1) and not _is_text(label):
        raise InputError(
            f"{path}: the last column is {label} on {count} of {len(rows)} rows, so it may not be the label. "
            "Add a header that names the right column 'label'."
        )


def _vector(cells: list[str], delimiter: str, line: int, findings: Findings) -> np.ndarray:
    with np.errstate(over="ignore"):
        try:
            vector = np.array(cells, np.float32)
        except ValueError:
            vector = np.array(
                [_number(cell, decimal_comma=delimiter != ",") for cell in cells], np.float32
            )
    if len(bad := np.flatnonzero(~np.isfinite(vector))):
        findings.error_at("not a plain, finite number such as 1234.5", line, cells[bad[0]])
    return vector


def _number(cell: str, decimal_comma: bool = True) -> float:
    """NaN for what is no number, or could be either of two."""
    if decimal_comma and not _MAYBE_THOUSANDS.fullmatch(cell):
        cell = cell.replace(",", ".")
    try:
        return float(cell.replace("\u2212", "-"))
    except ValueError:
        return np.nan


def _is_text(cell: str) -> bool:
    return bool(np.isnan(_number(cell)))


def _holds_a_vector(cells: list[str]) -> bool:
    return len(cells) > 2 and sum(not _is_text(cell) for cell in cells) >= max(2, len(cells) / 2)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _start_and_header(path: Path, delimiter: str) -> tuple[int, list[str]]:
    """The line at which the vectors start, and the header, if there is one. Titles may stand above it."""
    lines = _first_lines(path, delimiter)
    header: list[str] = []
    for number, cells in lines:
        # pandas numbers the columns that have no name.
        numbered = len(cells) > 3 and cells[:-1] == [
            str(column) for column in range(len(cells) - 1)
        ]
        named = any(_plain(cell) in LABEL_COLUMNS for cell in cells)
        if _holds_a_vector(cells) and (header or not (named or numbered)):
            return number, header
        if sum(map(bool, cells)) > 2:
            if not (named or numbered) and (header or not all(map(_is_text, cells))):
                return number, header  # A row of data, which is refused for its cells.
            header = cells
    raise InputError(
        f"{path} is not a table of vectors: no row has two or more numbers and a label."
    )


def _columns(path: Path, header: list[str]) -> tuple[int, int]:
    """The label's column, and where the values start among the others."""
    names = [_plain(name) for name in header]
    labels = [column for column, name in enumerate(names) if name in LABEL_COLUMNS]
    if len(labels) > 1:
        found = " or ".join(header[column] for column in labels)
        raise InputError(
            f"{path}: the label could be in the column {found}. Keep only one of them."
        )
    return (labels[0] if labels else -1), int(bool(names) and names[0] in _ROW_NUMBER_COLUMNS)


def _delimiter(path: Path) -> str:
    lines = islice(filter(str.strip, _text_lines(path)), _SAMPLE_LINES)
    return find_delimiter([*lines], _holds_a_vector) or ","


def _first_lines(path: Path, delimiter: str) -> list[_Line]:
    return list(islice(_lines(path, delimiter), _SAMPLE_LINES))


def _lines(path: Path, delimiter: str) -> Iterator[_Line]:
    """The number and cells of each line that is not blank."""
    for number, line in enumerate(_text_lines(path), 1):
        try:
            cells = [
                cell.strip()
                for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            ]
        except csv.Error as error:
            raise InputError(f"{path} cannot be read as a table: {error}") from None
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield number, cells


def _text_lines(path: Path) -> Iterator[str]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with closing(opener(path, "rt", encoding="utf-8-sig")) as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_LENGTH + 1), ""), 1):
                if len(line) > MAX_LINE_LENGTH:
                    raise InputError(
                        f"{path}: line {number} has more than {MAX_LINE_LENGTH:,} characters."
                    )
                yield line.strip("\n")
    except UnicodeDecodeError:
        raise InputError(
            f"{path} is not UTF-8 text. From a spreadsheet, save it as CSV UTF-8."
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read as a table: {error}") from None
