"""Splits a table into lines of cells, however it was saved, and finds a list's header."""

import csv
import gzip
import re
import zlib
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ....errors import InputError
from ....files import not_utf8_error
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

_EXCEL_HINT = re.compile(r"sep=.$")
_SAMPLE_LINES = 100
_MAX_LINE_LENGTH = 5_000_000
# On a tie the earlier wins, since commas may be decimal ones.
_DELIMITERS = "\t;,|"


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

    def is_row(cells: list[str]) -> bool:
        if len(cells) < 2:
            return False
        has_file = any(is_media_name(cell) or locate_clip(root, cell)[1] for cell in cells)
        return has_file or bool(_header_columns(cells))

    lines = list(read_lines(source, is_row))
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
    return re.sub(r"[\W_]", "", heading.casefold())


def read_lines(path: Path, is_row: Callable[[list[str]], bool]) -> Iterator[Line]:
    """Yields the lines that are not blank, one at a time, since a table may be huge.

    The delimiter is the one whose cells satisfy ``is_row`` on the most lines, if any does.
    csv.Sniffer is misled by titles and by commas in names.
    """
    votes = dict.fromkeys(_DELIMITERS, 0)
    for text in islice(filter(_unpadded, _text_lines(path)), _SAMPLE_LINES):
        start = text[: csv.field_size_limit()]
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([start], delimiter=delimiter, skipinitialspace=True))
            votes[delimiter] += is_row([cell.strip() for cell in cells if cell.strip()])
    if any(votes.values()):
        return _delimited_lines(path, max(votes, key=votes.__getitem__))
    texts = map(_unpadded, _text_lines(path))
    return (Line(number, [text]) for number, text in enumerate(texts, 1) if text)


def _unpadded(line: str) -> str:
    return line.strip().strip(_DELIMITERS + " ")


def _text_lines(path: Path) -> Iterator[str]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    number = 1
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            while line := file.readline(_MAX_LINE_LENGTH + 1):
                if len(line) > _MAX_LINE_LENGTH:
                    raise InputError(
                        f"{path}: line {number} has more than {_MAX_LINE_LENGTH:,} characters."
                    )
                if "\0" in line:
                    raise not_utf8_error(path, number)
                yield "" if _EXCEL_HINT.match(line) else line
                number += 1
    except UnicodeDecodeError as error:
        raise not_utf8_error(path, number + error.object.count(b"\n", 0, error.start)) from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read as a table: {error}") from None


def _header_position(lines: list[Line], root: str) -> int | None:
    """The last header before any file, since a title such as "Video labels" reads like one too."""
    found = None
    for position, line in enumerate(lines[:_SAMPLE_LINES]):
        if _header_columns(line.cells):
            found = position
        elif _holds_a_file(line.cells, root) or (found is not None and len(lines[found].cells) > 1):
            break
    return found


def _delimited_lines(source: Path, delimiter: str) -> Iterator[Line]:
    reader = csv.reader(_text_lines(source), delimiter=delimiter, skipinitialspace=True)
    number = 1
    try:
        for record in reader:
            # An open quote swallows the lines after it, and with them their files.
            spans_lines = reader.line_num > number
            if spans_lines and any(delimiter in cell and "\n" in cell for cell in record):
                raise csv.Error
            cells = [cell.strip() for cell in record]
            while cells and not cells[-1]:
                cells.pop()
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
