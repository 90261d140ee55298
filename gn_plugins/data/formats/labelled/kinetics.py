"""Read Kinetics' own CSV, which names YouTube clips and not files."""

import re
from pathlib import Path

from ...findings import Findings
from ...media import VIDEO_SUFFIXES, is_folder, suffix_of, visible_entries
from .labels import whole_number
from .rows import Row
from .table import KINETICS_COLUMN, Line

_COLUMNS = ("label", KINETICS_COLUMN, "timestart", "timeend")
_YOUTUBE_ID = re.compile(r"[\w-]+", re.ASCII)


def kinetics_rows(header: Line, lines: list[Line], root: str, findings: Findings) -> list[Row]:
    """Finds `<id>_<start:06>_<end:06>` or `<id>`, flat or in class folders, in `root` or `root/<split>`."""
    if not set(_COLUMNS) <= set(header.cells):
        cause = "a Kinetics CSV needs the columns label, youtube_id, time_start and time_end"
        findings.error_at(cause, header.number, ",".join(header.cells))
        return []
    top, rows = _Folder(root), []
    for number, cells in lines:
        record = dict(zip(header.cells, cells, strict=False))
        label, youtube_id, start, end = [record.get(column, "") for column in _COLUMNS]
        first, last = whole_number(start), whole_number(end)
        if len(cells) > len(header.cells):
            findings.error_at("more columns than the header", number, ",".join(cells))
        elif not label or not youtube_id:
            findings.error_at("needs a label and a YouTube id", number, ",".join(cells))
        elif not _YOUTUBE_ID.fullmatch(youtube_id):
            findings.error_at(
                "not a YouTube id (spreadsheets corrupt those that start with -)",
                number,
                youtube_id,
            )
        elif first is None or last is None:
            findings.error_at(
                "time_start and time_end must be whole seconds", number, ",".join(cells)
            )
        else:
            stem = f"{youtube_id}_{first:06}_{last:06}"
            path = _find(top.places(record.get("split", ""), label), (stem, youtube_id))
            name = path.removeprefix(root).lstrip("/") if path else f"{stem}.mp4"
            rows.append(Row(number, name, path or f"{root}/{name}", path is not None, label))
    return rows


class _Folder:
    """The videos of one folder by stem, listed once however many rows look there."""

    def __init__(self, path: str) -> None:
        self.videos: dict[str, str] = {}
        self._subfolders: dict[str, list[str]] = {}
        self._listed: dict[str, _Folder] = {}
        self._places: dict[tuple[str, str], list[_Folder]] = {}
        for entry in visible_entries(path):
            suffix = suffix_of(entry.name)
            if is_folder(entry):
                self._subfolders.setdefault(_loosely(entry.name), []).append(entry.path)
            elif suffix in VIDEO_SUFFIXES and (
                not entry.is_symlink() or Path(entry.path).is_file()
            ):
                stem = entry.name[: -len(suffix)]
                if suffix == ".mp4" or stem not in self.videos:
                    self.videos[stem] = entry.path

    def places(self, split: str, label: str) -> list["_Folder"]:
        if (split, label) not in self._places:
            bases = [self, *self._below(split)]
            self._places[split, label] = [
                place for base in bases for place in (*base._below(label), base)
            ]
        return self._places[split, label]

    def _below(self, name: str) -> list["_Folder"]:
        paths = self._subfolders.get(_loosely(name), [])
        self._listed.update({path: _Folder(path) for path in paths if path not in self._listed})
        return [self._listed[path] for path in paths]


def _find(folders: list[_Folder], stems: tuple[str, str]) -> str | None:
    for stem in stems:
        for folder in folders:
            if stem in folder.videos:
                return folder.videos[stem]
    return None


def _loosely(name: str) -> str:
    """Download scripts write "passing football (in game)" as passing_football_-in_game-, and so on."""
    return re.sub(r"[\W_]", "", name.casefold())
