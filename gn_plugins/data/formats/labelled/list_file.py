"""Reads a list of paths and labels, or Kinetics' own CSV, which names YouTube clips."""

import csv
import glob
import re
from collections import defaultdict

from ....errors import InputError
from ...dataset import Dataset
from ...findings import Findings
from ...media import (
    VIDEO_SUFFIXES,
    is_media_name,
    locate,
    locate_clip,
    names_a_file,
    suffix_of,
)
from ..source import Source
from .labels import Row, labelled_dataset, whole_number
from .table import (
    ID_COLUMNS,
    KINETICS_COLUMN,
    LABEL_COLUMNS,
    PATH_COLUMNS,
    PATH_THEN_REST,
    Line,
    column_name,
    read_table,
)

_MAX_LINE_LENGTH = 5000
_NUMBER_THEN_MORE = re.compile(r"\d+\s+\S")
_EXTRA_COLUMNS = (
    "more columns than a path and a label (a header such as path,frames,label says which to use)"
)
_KINETICS_COLUMNS = (KINETICS_COLUMN, "timestart", "timeend")
_YOUTUBE_ID = re.compile(r"[\w-]+", re.ASCII)


def read_list_file(source: Source) -> Dataset:
    """Reads a list file. Its paths start from the source's root, or else from its own folder."""
    if is_media_name(source.path.name):
        raise InputError(
            f"{source.name}: one image or video, not a list or a folder of class folders"
        )
    root = str((source.root or source.path.parent).resolve())
    header, lines = read_table(source.path, root)
    findings = source.findings
    if header and KINETICS_COLUMN in header.cells:
        rows = _kinetics_rows(header, lines, root, findings)
    else:
        rows = _plain_rows(source, header, lines, root)
    unlabelled = [row for row in rows if not row.label]
    if len(unlabelled) == len(rows) and any(row.exists or is_media_name(row.name) for row in rows):
        if source.needs_labels:
            raise InputError(f"{source.name} has no labels, so only predict can take it.")
        return labelled_dataset(source, rows, [""])
    for row in unlabelled:
        findings.error_at("needs a path and then a label", row.line, row.name)
    return labelled_dataset(source, [row for row in rows if row.label])


def _plain_rows(source: Source, header: Line | None, lines: list[Line], root: str) -> list[Row]:
    findings = source.findings
    path_column = 0
    label_column = 1
    width = 2
    if header:
        known = PATH_COLUMNS if PATH_COLUMNS.intersection(header.cells) else ID_COLUMNS
        path_column = _find_column(source, header, known, "path")
        label_column = _find_column(source, header, LABEL_COLUMNS, "label")
        width = len(header.cells)
    rows = []
    unquoted = []
    for number, cells in lines:
        text = " ".join(cells)
        if len(text) > _MAX_LINE_LENGTH:
            findings.error_at("too long for a path and a label", number, text)
            continue
        is_bare = len(cells) == 1 and '"' not in text
        if len(cells) == 1:
            cells = _split_at_spaces(text, root, label_first=label_column < path_column)
        elif not header:
            cells = list(filter(None, cells))
            if len(cells) == 2 and is_media_name(cells[1]) and not names_a_file(root, cells[0]):
                cells.reverse()  # The label comes first.
        if len(cells) > width:
            findings.error_at(_EXTRA_COLUMNS, number, text)
            continue
        cells = cells + [""] * width
        name = cells[path_column]
        label = cells[label_column]
        if not name:
            findings.error_at("needs a path and then a label", number, text)
            continue
        rows.append(Row(number, name, *locate_clip(root, name), label))
        if is_bare and label:
            unquoted.append(rows[-1])
    if all(_NUMBER_THEN_MORE.match(row.label) for row in unquoted):
        for row in unquoted:
            findings.error_at(
                f"{_EXTRA_COLUMNS}; if this is one class name, quote it", row.line, row.label
            )
    _check_stray_text([row for row in rows if row.label], root, findings)
    return rows


def _find_column(source: Source, header: Line, known: frozenset[str], preferred: str) -> int:
    if preferred in header.cells:
        known = frozenset([preferred])
    found = [name for name in header.cells if name in known]
    if len(found) > 1:
        raise InputError(
            f"{source.name}: line {header.number}: the {preferred} could be in the column "
            f"{' or '.join(found)}; name only the right one '{preferred}'"
        )
    return header.cells.index(found[0])


def _split_at_spaces(text: str, root: str, label_first: bool) -> list[str]:
    """Parts a path from its label by quotes, an extension or the disk. Both may hold spaces."""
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
    if not label_first:
        splits.reverse()  # The longest path is tried first.
    for split in splits:
        if locate_clip(root, split[label_first])[1]:
            return split
    if not splits or locate_clip(root, text)[1] or (is_media_name(text) and not label_first):
        return [text]
    return splits[0]


def _check_stray_text(rows: list[Row], root: str, findings: Findings) -> None:
    """A title or a total must not pass for a missing file, and bring a class of its own with it."""
    labels = {row.label for row in rows if row.exists or is_media_name(row.name)}
    cause = (
        f"no image or video of this name is in {root} "
        "(if the line is a title or a header, remove it or put the header 'path,label' above the "
        "files)"
    )
    for row in rows:
        if row.label not in labels:
            findings.error_at(cause, row.line, f"{row.name} {row.label}")
        elif is_media_name(row.label):
            findings.error_at("a file name where the label should be", row.line, row.label)


def _kinetics_rows(header: Line, lines: list[Line], root: str, findings: Findings) -> list[Row]:
    """Finds ``<id>_<start:06>_<end:06>`` or ``<id>``, in ``root`` or ``root/<split>``."""
    if not set(_KINETICS_COLUMNS) <= set(header.cells):
        findings.error_at(
            "a Kinetics CSV needs the columns youtube_id, time_start and time_end",
            header.number,
            ",".join(header.cells),
        )
        return []
    videos = _videos_below(root)
    rows = []
    for number, cells in lines:
        text = ",".join(cells)
        record = defaultdict(str, zip(header.cells, cells, strict=False))
        label = record["label"]  # The test set has none.
        youtube_id, start, end = (record[column] for column in _KINETICS_COLUMNS)
        first = whole_number(start)
        last = whole_number(end)
        if len(cells) > len(header.cells):
            findings.error_at("more columns than the header", number, text)
        elif not _YOUTUBE_ID.fullmatch(youtube_id):
            findings.error_at(
                "not a YouTube id (spreadsheets corrupt those that start with -)",
                number,
                youtube_id,
            )
        elif first is None or last is None:
            findings.error_at("time_start and time_end must be whole seconds", number, text)
        else:
            stem = f"{youtube_id}_{first:06}_{last:06}"
            split = column_name(record["split"])
            own = column_name(label)
            places = (f"{own}/", "", f"{split}/{own}/", f"{split}/")
            keys = (place + name for name in (stem, youtube_id) for place in places)
            name = next((videos[key] for key in keys if key in videos), f"{stem}.mp4")
            rows.append(Row(number, name, *locate(root, name), label))
    return rows


def _videos_below(root: str) -> dict[str, str]:
    """Returns the videos up to two folders down, by their paths without the extension.

    Folders are spelled as by ``column_name``, since download scripts write "passing football (in
    game)" as passing_football_-in_game-.
    """
    videos = {}
    for pattern in ("*", "*/*", "*/*/*"):
        for name in sorted(glob.iglob(pattern, root_dir=root)):  # noqa: PTH207 - pathlib is slow.
            if suffix_of(name) in VIDEO_SUFFIXES:
                *folders, stem = name.rpartition(".")[0].split("/")
                key = "/".join([*map(column_name, folders), stem])
                if key not in videos or suffix_of(name) == ".mp4":
                    videos[key] = name
    return videos
