"""A table with a file and a 0 or a 1 for each class on each row, as Roboflow's _classes.csv."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...errors import InputError
from ..dataset import Dataset
from ..findings import Findings
from ..media import head_of, names_a_file
from .labelled.labels import class_name, whole_number
from .labelled.reader import named_dataset
from .labelled.rows import located_rows
from .labelled.table import Line, read_table
from .source import Source, register_format

_FIRST_LINES = 20


class _Table(NamedTuple):
    file_column: int
    classes: list[str]
    rows: list[Line]


def _path(source: Source) -> Path:
    return source.path / "_classes.csv" if source.path.is_dir() else source.path


def _file_column(cells: list[str], root: str) -> int | None:
    """Returns the column of the file, if the row has one and otherwise only zeros and ones."""
    others = [column for column, cell in enumerate(cells) if whole_number(cell) not in (0, 1)]
    if len(cells) < 3 or len(others) > 1:
        return None
    column = others[0] if others else 0
    return column if names_a_file(root, cells[column]) else None


def _table(source: Source) -> _Table | None:
    """The header is the line before the first file."""
    path = _path(source)
    root = str(source.root or path.parent)
    if path.suffix.lower() not in (".csv", ".tsv") or not path.is_file():
        return None
    # A table of vectors may be huge, so only one that begins with a file's name is read whole.
    lines = head_of(path).splitlines()[:_FIRST_LINES]
    cells = {cell.strip('" ') for line in lines for cell in re.split(r"[,;\t|]", line)}
    if not any(names_a_file(root, cell) for cell in cells if 0 < len(cell) < 250):
        return None
    with suppress(InputError):  # The list reader says what is wrong with it.
        table = read_table(path, root)
        for start, line in enumerate(table.lines[:_FIRST_LINES] if table.header is None else ()):
            column = _file_column(line.cells, root)
            if column is not None and start:
                header = table.lines[start - 1].cells
                names = header[:column] + header[column + 1 :]
                return _Table(column, [*map(class_name, names)], table.lines[start:])
            if any(names_a_file(root, cell) for cell in line.cells):
                break
    return None


@register_format(lambda source: _table(source) is not None)
def read_one_hot(source: Source) -> Dataset:
    table = _table(source)
    assert table is not None
    classes = table.classes
    findings = Findings(_path(source))
    if len(set(classes)) < len(classes):
        findings.error("the line above the first file must name each class once", " ".join(classes))
    listed = []
    for line, cells in table.rows:
        marks = [
            whole_number(cell) for column, cell in enumerate(cells) if column != table.file_column
        ]
        is_whole = len(marks) == len(classes) == len(cells) - 1
        if is_whole and marks.count(1) == 1 and marks.count(0) == len(marks) - 1:
            listed.append((line, cells[table.file_column], classes[marks.index(1)]))
        else:
            findings.error_at(
                "needs a 1 for exactly one class and a 0 for each other", line, " ".join(cells)
            )
    findings.require_sound()
    source.inventory.use([_path(source)])
    return named_dataset(source, located_rows(listed, _path(source), source.root), classes)
