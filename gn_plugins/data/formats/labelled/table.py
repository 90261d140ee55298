"""Splits a list file into a header and lines of cells, however it was saved."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ....errors import InputError
from ....files import not_utf8_error, read_text
from ...media import MEDIA_SUFFIX_PATTERN, is_media_name, locate_clip, names_a_file

_FILE_WORDS = ("file", "video", "image", "img", "clip")
PATH_COLUMNS = frozenset(
    {"path", "name", *_FILE_WORDS}
    | {word + end for word in _FILE_WORDS for end in ("path", "name", "file")}
)
# These name the file only in a table that has none of the above.
ID_COLUMNS = frozenset({"id", *(f"{word}id" for word in _FILE_WORDS)})
LABEL_COLUMNS = frozenset(
    word + end
    for word in ("label", "class", "category", "action", "target")
    for end in ("", "s", "name", "id", "index", "idx")
)
KINETICS_COLUMN = "youtubeid"
PATH_THEN_REST = re.compile(rf"(.*?(?:{MEDIA_SUFFIX_PATTERN}))\s+(.+)", re.IGNORECASE)

_EXCEL_HINT = re.compile(r"\Asep=.$", re.MULTILINE)
_SAMPLE_LINES = 100


# On a tie the earlier wins, since commas may be decimal ones.
DELIMITERS = "\t;,|"


class Line(NamedTuple):
    number: int
    cells: list[str]  # a single cell where only spaces part the columns


def read_table(source: Path, root: str) -> tuple[Line | None, list[Line]]:
    """Reads a list, without its blank lines, titles above the header and repeats of the header.

    Args:
        source: The list.
        root: The folder that its paths start from.

    Returns:
        The header with its cells as ``column_name`` spells them, or None, and the other lines.
    """
    try:
        text = _EXCEL_HINT.sub("", read_text(source))
    except OSError as error:
        raise InputError(f"{source}: cannot be read ({error.strerror})") from None
    if "\0" in text:
        raise not_utf8_error(source, text.count("\n", 0, text.index("\0")) + 1)

    def is_row(cells: list[str]) -> bool:
        if len(cells) < 2:
            return False
        has_file = any(is_media_name(cell) or locate_clip(root, cell)[1] for cell in cells)
        return has_file or bool(_header_columns(cells))

    filled = (line for line in io.StringIO(text) if line.strip(" \n" + DELIMITERS))
    delimiter = find_delimiter(list(islice(filled, _SAMPLE_LINES)), is_row)
    if delimiter:
        lines = list(_delimited_lines(source, text, delimiter))
    else:
        contents = (line.strip().strip(DELIMITERS + " ") for line in text.split("\n"))
        lines = [Line(number, [content]) for number, content in enumerate(contents, 1) if content]

    position = _header_position(lines, root)
    if position is None:
        return None, lines
    header = lines[position]
    columns = _header_columns(header.cells)
    body = [line for line in lines[position + 1 :] if line.cells != header.cells]
    if KINETICS_COLUMN in columns:
        # Sorting a sheet can move rows above the header. These name no file, so go by their width.
        body = [line for line in lines[:position] if len(line.cells) >= len(columns)] + body
    return Line(header.number, columns), body


def column_name(heading: str) -> str:
    """Returns only the letters and digits of a heading, in lower case."""
    return re.sub(r"[\W_]", "", heading.lower())


def _trimmed(record: list[str]) -> list[str]:
    """Returns a row's cells without their padding, and without the empty ones at its end."""
    cells = [cell.strip() for cell in record]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _header_position(lines: list[Line], root: str) -> int | None:
    """The last header before any file, since a title such as "Video labels" reads like one too."""
    found = None
    for position, line in enumerate(lines[:_SAMPLE_LINES]):
        if _header_columns(line.cells):
            found = position
        elif _holds_a_file(line.cells, root) or (found is not None and len(lines[found].cells) > 1):
            break
    return found


def _delimited_lines(source: Path, text: str, delimiter: str) -> Iterator[Line]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    number = 1
    try:
        for record in reader:
            # An open quote swallows the lines after it, and with them their files.
            spans_lines = reader.line_num > number
            if spans_lines and any(delimiter in cell and "\n" in cell for cell in record):
                raise csv.Error
            cells = _trimmed(record)
            if cells:
                yield Line(number, cells)
            number = reader.line_num + 1
    except csv.Error:
        raise InputError(
            f"{source}: line {number} has a quote that is not closed, or is too long"
        ) from None


def _header_columns(cells: list[str]) -> list[str]:
    """The column names, or none if this is no header."""
    columns = list(map(column_name, cells))
    if len(cells) == 1:
        columns = list(map(column_name, cells[0].lstrip("# ").split()))
        # A title may well hold the words "video" and "labels".
        if not set(columns) <= PATH_COLUMNS | LABEL_COLUMNS:
            return []
    has_path = (PATH_COLUMNS | ID_COLUMNS).intersection(columns)
    if (has_path and LABEL_COLUMNS.intersection(columns)) or KINETICS_COLUMN in columns:
        return columns
    return []


def _holds_a_file(cells: list[str], root: str) -> bool:
    if len(cells) == 1:
        cells = [cells[0], cells[0].rpartition(" ")[0], cells[0].partition(" ")[0]]
    return any(
        names_a_file(root, cell.strip('"')) or PATH_THEN_REST.match(cell) for cell in cells if cell
    )


def find_delimiter(lines: Sequence[str], is_row: Callable[[list[str]], bool]) -> str | None:
    """Returns the delimiter whose cells satisfy ``is_row`` on the most lines, if any does.

    csv.Sniffer is misled by titles and by commas in names.
    """

    def count_rows(delimiter: str) -> int:
        rows = (split_line(line[: csv.field_size_limit()], delimiter) for line in lines)
        return sum(is_row(list(filter(None, cells))) for cells in rows)

    return max(filter(count_rows, DELIMITERS), key=count_rows, default=None)


def split_line(line: str, delimiter: str) -> list[str]:
    """Returns the trimmed cells of one line. Raises ``csv.Error`` for an overlong cell."""
    return _trimmed(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
