"""Read the rows of a list of paths and labels."""

import csv
import re
from pathlib import Path

from ....errors import InputError
from ...findings import Findings
from ...media import is_media_name, locate_clip, names_a_file
from .kinetics import kinetics_rows
from .rows import Row
from .table import (
    ID_COLUMNS,
    KINETICS_COLUMN,
    LABEL_COLUMNS,
    PATH_COLUMNS,
    PATH_THEN_REST,
    Line,
    read_table,
)

_MAX_LINE_LENGTH = 5000
_NUMBER_THEN_MORE = re.compile(r"\d+\s+\S")
_EXTRA_COLUMNS = (
    "more columns than a path and a label (a header such as path,frames,label says which to use)"
)


def list_rows(source: Path, root: str) -> list[Row]:
    table, findings = read_table(source, root), Findings(source)
    if table.header and KINETICS_COLUMN in table.header.cells:
        rows = kinetics_rows(table.header, table.lines, root, findings)
    else:
        rows = _plain_rows(source, table.header, table.lines, root, findings)
    check_duplicates(rows, findings)
    findings.require_sound()
    return rows


def _plain_rows(
    source: Path, header: Line | None, lines: list[Line], root: str, findings: Findings
) -> list[Row]:
    path_column, label_column, width = 0, 1, 2
    if header:
        known = PATH_COLUMNS if PATH_COLUMNS.intersection(header.cells) else ID_COLUMNS
        path_column = _column(source, header, known, "path")
        label_column = _column(source, header, LABEL_COLUMNS, "label")
        width = len(header.cells)
    rows, unquoted = [], []
    for number, cells in lines:
        text = " ".join(cells)
        if len(text) > _MAX_LINE_LENGTH:
            findings.error_at("too long for a path and a label", number, text)
            continue
        is_bare = len(cells) == 1 and '"' not in text
        if len(cells) == 1:
            cells = _split_at_spaces(text, root, label_first=label_column < path_column)
        elif not header:
            cells = _path_first([cell for cell in cells if cell], root)
        if len(cells) > width:
            findings.error_at(_EXTRA_COLUMNS, number, text)
            continue
        cells = cells + [""] * (width - len(cells))
        name, label = cells[path_column], cells[label_column]
        if not name or not label:
            findings.error_at("needs a path and then a label", number, text)
            continue
        rows.append(Row(number, name, *locate_clip(root, name), label))
        if is_bare:
            unquoted.append(rows[-1])
    if unquoted and all(_NUMBER_THEN_MORE.match(row.label) for row in unquoted):
        for row in unquoted:
            findings.error_at(
                f"{_EXTRA_COLUMNS}; if this is one class name, quote it", row.line, row.label
            )
    _check_stray_text(rows, root, findings)
    return rows


def _column(source: Path, header: Line, known: frozenset[str], preferred: str) -> int:
    found = [name for name in header.cells if name == preferred] or [
        n for n in header.cells if n in known
    ]
    if len(found) > 1:
        raise InputError(
            f"{source}: line {header.number}: the {preferred} could be in the column {' or '.join(found)}; "
            f"name only the right one '{preferred}'"
        )
    return header.cells.index(found[0])


def _path_first(cells: list[str], root: str) -> list[str]:
    if len(cells) == 2 and is_media_name(cells[1]) and not names_a_file(root, cells[0]):
        return cells[::-1]
    return cells


def _split_at_spaces(text: str, root: str, label_first: bool) -> list[str]:
    """Both the path and the label may hold spaces: quotes, an extension or the disk say where they part."""
    if text.startswith('"') or (text.endswith('"') and ' "' in text):
        cells = next(csv.reader([text], delimiter=" ", skipinitialspace=True))
        if len(cells) == 2:
            return cells
        # One side is quoted and the other is not, or a spreadsheet quoted the line as one cell.
        text = " ".join(cells)
    if not label_first and (match := PATH_THEN_REST.fullmatch(text)):
        name, rest = match.groups()
        if not PATH_THEN_REST.fullmatch(rest):
            return [name, rest]
    splits = [[text[: gap.start()], text[gap.end() :]] for gap in re.finditer(r"\s+", text)]
    on_disk = [split for split in splits if locate_clip(root, split[label_first])[1]]
    if on_disk:
        return on_disk[0] if label_first else on_disk[-1]
    if not splits or locate_clip(root, text)[1] or (is_media_name(text) and not label_first):
        return [text]
    return splits[0] if label_first else splits[-1]


def _check_stray_text(rows: list[Row], root: str, findings: Findings) -> None:
    """A title or a total must not pass for a missing file, and bring a class of its own with it."""
    labels = {row.label for row in rows if row.exists or is_media_name(row.name)}
    cause = (
        f"no image or video of this name is in {root} "
        "(if the line is a title or a header, remove it or put the header 'path,label' above the files)"
    )
    for row in rows:
        if row.label not in labels:
            findings.error_at(cause, row.line, f"{row.name} {row.label}")
        elif is_media_name(row.label):
            findings.error_at("a file name where the label should be", row.line, row.label)


def check_duplicates(rows: list[Row], findings: Findings) -> None:
    first_lines: dict[str, int] = {}
    for row in rows:
        first = first_lines.setdefault(row.path, row.line)
        if first != row.line:
            findings.error_at("listed twice", row.line, f"{row.name}, as on line {first}")
