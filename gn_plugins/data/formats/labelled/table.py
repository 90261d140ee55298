"""Split a list file into a header and lines of cells, however it was saved."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ....errors import InputError
from ...media import MEDIA_SUFFIXES, is_media_name, locate_clip, names_a_file
from ..delimiter import DELIMITERS, find_delimiter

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
PATH_THEN_REST = re.compile(
    rf"(.*?(?:{'|'.join(re.escape(suffix) for suffix in sorted(MEDIA_SUFFIXES))}))\s+(.+)",
    re.IGNORECASE,
)

_EXCEL_HINT = re.compile(r"\Asep=.$", re.MULTILINE)
_SAMPLE_LINES = 100


class Line(NamedTuple):
    number: int
    cells: list[str]  # a single cell where only spaces part the columns


@dataclass(frozen=True)
class Table:
    header: Line | None  # its cells in lower case, letters and digits only
    lines: list[Line]


def read_table(source: Path, root: str) -> Table:
    """Leaves out blank lines, titles above the header and repeats of the header, and nothing else."""
    text = _read_text(source)
    delimiter = _find_delimiter(text, root)
    lines = list(_delimited_lines(source, text, delimiter) if delimiter else _whole_lines(text))
    position = _header_position(lines, root)
    if position is None:
        return Table(None, lines)
    header = lines[position]
    columns = _header_columns(header.cells)
    # Sorting a sheet can move rows above the header. Those of Kinetics name no file, so go by their width.
    above = [
        line
        for line in lines[:position]
        if KINETICS_COLUMN in columns and len(line.cells) >= len(columns)
    ]
    below = [line for line in lines[position + 1 :] if line.cells != header.cells]
    return Table(Line(header.number, columns), above + below)


def _header_position(lines: list[Line], root: str) -> int | None:
    """The last header before any file, since a title such as "Video labels" reads like one too."""
    found = None
    for position, line in enumerate(lines[:_SAMPLE_LINES]):
        if _header_columns(line.cells):
            found = position
        elif _holds_a_file(line.cells, root) or (found is not None and len(lines[found].cells) > 1):
            break
    return found


def _read_text(source: Path) -> str:
    advice = "a list is a text file: from a spreadsheet, save it as CSV UTF-8"
    try:
        text = source.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{source}: line {line} is not UTF-8 text ({advice})") from None
    except OSError as error:
        raise InputError(f"{source}: cannot be read ({error.strerror})") from None
    if "\0" in text:
        raise InputError(f"{source}: not UTF-8 text ({advice})")
    return _EXCEL_HINT.sub("", text)


def _find_delimiter(text: str, root: str) -> str | None:
    """The character that parts a path from its label on most lines. Names may hold the others."""
    sample = list(
        islice(
            (line for line in io.StringIO(text) if line.strip(" \n" + DELIMITERS)), _SAMPLE_LINES
        )
    )

    def is_row(cells: list[str]) -> bool:
        if len(cells) < 2:
            return False
        has_file = any(is_media_name(cell) or locate_clip(root, cell)[1] for cell in cells)
        return has_file or bool(_header_columns(cells))

    return find_delimiter(sample, is_row)


def _delimited_lines(source: Path, text: str, delimiter: str) -> Iterator[Line]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    number = 1
    try:
        for record in reader:
            cells = [cell.strip() for cell in record]
            # An open quote swallows the lines after it, and with them their files.
            if reader.line_num > number and any(
                delimiter in cell and "\n" in cell for cell in record
            ):
                raise csv.Error
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Line(number, cells)
            number = reader.line_num + 1
    except csv.Error:
        raise InputError(
            f"{source}: line {number} has a quote that is not closed, or is too long"
        ) from None


def _whole_lines(text: str) -> Iterator[Line]:
    for number, line in enumerate(io.StringIO(text), 1):
        if content := line.strip().strip(DELIMITERS + " "):
            yield Line(number, [content])


def _header_columns(cells: list[str]) -> list[str]:
    """The column names, or none if this is no header."""
    names = cells[0].lstrip("# ").split() if len(cells) == 1 else cells
    columns = [re.sub(r"[\W_]", "", name.lower()) for name in names]
    if len(cells) == 1 and not set(columns) <= PATH_COLUMNS | LABEL_COLUMNS:
        # A title may well hold the words "video" and "labels".
        return []
    has_both = (PATH_COLUMNS | ID_COLUMNS).intersection(columns) and LABEL_COLUMNS.intersection(
        columns
    )
    return columns if has_both or KINETICS_COLUMN in columns else []


def _holds_a_file(cells: list[str], root: str) -> bool:
    if len(cells) == 1:
        cells = [cells[0], cells[0].rpartition(" ")[0], cells[0].partition(" ")[0]]
    return any(
        names_a_file(root, cell.strip('"')) or PATH_THEN_REST.match(cell) for cell in cells if cell
    )
