"""A table with a file and a 0 or a 1 for each class on each row, as Roboflow's _classes.csv."""

import re
from contextlib import suppress
from pathlib import Path

from ...errors import InputError
from ..dataset import Dataset
from ..media import head_of, names_a_file
from .labelled.labels import labelled_dataset, locate_rows, normalize_label, whole_number
from .labelled.table import Line, read_table
from .source import Source, register_format

_FIRST_LINES = 20


def _path(source: Source) -> Path:
    if source.path.is_dir():
        return source.path / "_classes.csv"
    return source.path


def _file_column(cells: list[str], root: str) -> int | None:
    """Returns the column of the file, if the row has one and otherwise only zeros and ones."""
    others = [column for column, cell in enumerate(cells) if whole_number(cell) not in (0, 1)]
    if len(cells) < 3 or len(others) > 1:
        return None
    column = min(others, default=0)
    if names_a_file(root, cells[column]):
        return column
    return None


def _table(source: Source) -> tuple[int, list[str], list[Line]] | None:
    """Returns the files' column, the classes from the line above the first file, and the rows."""
    path = _path(source)
    root = str(source.root or path.parent)
    if path.suffix.lower() not in (".csv", ".tsv") or not path.is_file():
        return None
    # A table of vectors may be huge, so only one that begins with a file's name is read whole.
    cells = {cell.strip('" ') for cell in re.split(r"[,;\t|\r\n]", head_of(path))}
    if not any(names_a_file(root, cell) for cell in cells if 0 < len(cell) < 250):
        return None
    with suppress(InputError):  # The list reader says what is wrong with it.
        list_header, rows = read_table(path, root)
        if list_header is not None:
            return None
        for start, row in enumerate(rows[:_FIRST_LINES]):
            column = _file_column(row.cells, root)
            if column is not None and start:
                names = list(map(normalize_label, rows[start - 1].cells))
                return column, names[:column] + names[column + 1 :], rows[start:]
            if any(names_a_file(root, cell) for cell in row.cells):
                break
    return None


@register_format(_table)
def read_one_hot(source: Source) -> Dataset:
    table = _table(source)
    assert table is not None
    file_column, classes, rows = table
    path = _path(source)
    findings = source.findings
    if len(set(classes)) < len(classes):
        findings.error("the line above the first file must name each class once", " ".join(classes))
    listed = []
    for line, cells in rows:
        marks = [whole_number(cell) for column, cell in enumerate(cells) if column != file_column]
        is_complete = len(marks) == len(classes) == len(cells) - 1
        if is_complete and marks.count(1) == 1 and set(marks) <= {0, 1}:
            listed.append((line, cells[file_column], classes[marks.index(1)]))
        else:
            findings.error_at(
                "needs a 1 for exactly one class and a 0 for each other", line, " ".join(cells)
            )
    source.inventory.use([path])
    return labelled_dataset(source, locate_rows(listed, path, source.root), classes)
