"""A table with a file and then a 0 or a 1 for each class, as Roboflow's _classes.csv."""

import re
from contextlib import suppress
from pathlib import Path

from ...errors import InputError
from ..dataset import Dataset
from ..findings import Findings
from ..media import names_a_file
from .labelled.labels import class_name, whole_number
from .labelled.reader import named_dataset
from .labelled.rows import located_rows
from .labelled.table import Line, read_table
from .source import Source, head_of, register_format

_ROW = re.compile(r'(.{1,500}?)(?:[,;\t|][ "]*[01](?:[.,]0+)?[ "]*){2}[-\d,;\t|. "]*')


def _path(source: Source) -> Path:
    return source.path / "_classes.csv" if source.path.is_dir() else source.path


def _table(source: Source) -> tuple[list[str], list[Line]] | None:
    """The classes and the rows. The header is the line before the first file."""
    path = _path(source)
    root = str(source.root or path.parent)
    if path.suffix.lower() not in (".csv", ".tsv") or not path.is_file():
        return None
    # A table of vectors may be huge, so only one that begins with such rows is read whole.
    starts = filter(None, (_ROW.fullmatch(line) for line in head_of(path).splitlines()[:20]))
    if not any(names_a_file(root, start[1].strip('" ')) for start in starts):
        return None
    with suppress(InputError):  # The list reader says what is wrong with it.
        table = read_table(path, root)
        start = next(
            (place for place, line in enumerate(table.lines[:20]) if names_a_file(root, line.cells[0])), 0
        )
        names, rows = table.lines[start - 1].cells[1:] if start else [], table.lines[start:]
        if (
            table.header is None
            and len(names) > 1
            and all(whole_number(cell) in (0, 1) for cell in rows[0].cells[1:])
            and len(rows[0].cells) > 2
        ):
            return [*map(class_name, names)], rows
    return None


@register_format(lambda source: _table(source) is not None)
def read_one_hot(source: Source) -> Dataset:
    classes, lines = _table(source) or ([], [])
    listed, findings = [], Findings(_path(source))
    if len(set(classes)) < len(classes):
        findings.error("the line above the first file must name each class once", " ".join(classes))
    for line, (name, *cells) in lines:
        marks = [whole_number(cell) for cell in cells]
        if len(marks) != len(classes) or marks.count(1) != 1 or marks.count(0) != len(marks) - 1:
            findings.error_at(
                "needs a 1 for exactly one class and a 0 for each other", line, " ".join([name, *cells])
            )
        else:
            listed.append((line, name, classes[marks.index(1)]))
    findings.require_sound()
    return named_dataset(source, located_rows(listed, _path(source), source.root), classes)
