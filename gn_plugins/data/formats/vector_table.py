"""Reads a table of vectors: CSV, perhaps gzipped, with numbers and then a label on each row."""

import math
import re
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np

from ...errors import InputError
from ..dataset import Dataset
from ..findings import Findings
from ..media import names_a_file
from .labelled.labels import Row, labelled_dataset, numerals
from .labelled.table import (
    KINETICS_COLUMN,
    LABEL_COLUMNS,
    PATH_COLUMNS,
    column_name,
    read_lines,
)
from .source import Source, register_format

MAX_VALUES = 250_000_000

_SAMPLE_LINES = 20
_USUAL_SHARE = 0.9
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_ROW_NUMBER_COLUMNS = ("", "id", "index", "unnamed0")


def _recognises(source: Source) -> bool:
    """Whether one of the first rows is a label and several numbers, and none is like a list's."""
    path = source.path
    if path.suffix.lower() == ".gz":
        return True
    try:
        lines = list(islice(read_lines(path, _holds_a_vector), _SAMPLE_LINES))
    except InputError:  # It is a folder, or the list reader says what is wrong with it.
        return False
    if not any(_holds_a_vector(cells) for _, cells in lines):
        return False
    folder = str(source.root or path.parent)
    for _, cells in lines:
        headings = set(map(column_name, cells))
        if not _holds_a_vector(cells) and headings & {*PATH_COLUMNS, KINETICS_COLUMN}:
            return False
        for cell in (cells[0], cells[-1]):
            if cell and _is_text(cell) and names_a_file(folder, cell):
                return False
    return True


@register_format(_recognises)
def read_vector_table(source: Source) -> Dataset:
    path = source.path
    findings = source.findings
    start, header = _start_and_header(path)
    label_column = _label_column(path, header)
    first_column = 0
    if header and column_name(header[0]) in _ROW_NUMBER_COLUMNS:
        findings.note("a column of row numbers: left out", header[0])
        first_column = 1

    rows: list[Row] = []
    vectors = []
    width = len(header)
    for number, cells in read_lines(path, _holds_a_vector):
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
        name = f"{path.name} line {number}"
        rows.append(Row(number, name, name, True, cells.pop(label_column)))
        vectors.append(_vector(cells[first_column:], number, findings))
    findings.require_sound()
    if header:
        del header[label_column]
    else:
        _require_labels_last(path, rows)

    dataset = labelled_dataset(source, rows, kind="vector")
    dataset.columns = header[first_column:]
    for record, vector in zip(dataset.records, vectors, strict=True):
        record["values"] = vector
    return dataset


def _label_column(path: Path, header: list[str]) -> int:
    found = [heading for heading in header if column_name(heading) in LABEL_COLUMNS]
    if len(found) > 1:
        raise InputError(
            f"{path}: the label could be in the column {' or '.join(found)}. Keep only one of them."
        )
    if found:
        return header.index(found[0])
    return -1


def _require_labels_last(path: Path, rows: list[Row]) -> None:
    """Where a table of pictures has its labels first, a corner pixel would pass for them."""
    ((label, count),) = Counter(row.label for row in rows).most_common(1)
    if count > max(_USUAL_SHARE * len(rows), 1) and not _is_text(label):
        raise InputError(
            f"{path}: the last column is {label} on {count} of {len(rows)} rows, so it may not be "
            "the label. Add a header that names the right column 'label'."
        )


def _vector(cells: list[str], line: int, findings: Findings) -> np.ndarray:
    with np.errstate(over="ignore"):
        try:
            vector = np.array(cells, np.float32)
        except ValueError:
            vector = np.array(list(map(_number, cells)), np.float32)
    finite = np.isfinite(vector)
    if not finite.all():
        findings.error_at("not a plain, finite number such as 1234.5", line, cells[finite.argmin()])
    return vector


def _number(cell: str) -> float:
    """NaN for what is no number, or could be either of two."""
    if not _MAYBE_THOUSANDS.fullmatch(cell):
        cell = cell.replace(",", ".")
    try:
        return float(cell.replace("\u2212", "-"))
    except ValueError:
        return np.nan


def _is_text(cell: str) -> bool:
    return math.isnan(_number(cell))


def _holds_a_vector(cells: list[str]) -> bool:
    return len(cells) > 2 and sum(not _is_text(cell) for cell in cells) >= max(2, len(cells) / 2)


def _start_and_header(path: Path) -> tuple[int, list[str]]:
    """Returns the line at which the vectors start, and any header. Titles may stand above it."""
    header: list[str] = []
    for number, cells in islice(read_lines(path, _holds_a_vector), _SAMPLE_LINES):
        # pandas numbers the columns that have no name.
        numbered = len(cells) > 3 and cells[:-1] == numerals(len(cells) - 1)
        is_header = numbered or any(column_name(cell) in LABEL_COLUMNS for cell in cells)
        if _holds_a_vector(cells) and (header or not is_header):
            return number, header
        if sum(map(bool, cells)) > 2:
            if not is_header and (header or not all(map(_is_text, cells))):
                return number, header  # A row of data, which is refused for its cells.
            header = cells
    raise InputError(
        f"{path} is not a table of vectors: no row has two or more numbers and a label."
    )
