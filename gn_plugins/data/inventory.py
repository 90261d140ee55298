"""One walk of a dataset's folder, and the account of what became of each file in it."""

# pathlib is several times slower, which shows on folders of a million files.
# ruff: noqa: PTH110, PTH120

import copy
import itertools
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..files import OUTPUT_MARKS
from .dataset import Dataset
from .media import enclosing_folders, head_of, is_folder, is_media_name, suffix_of, visible_entries

# What predict writes beside its sources.json.
_PREDICTED = ("_pred.png", "_pred.mp4", "_timeline.png")
_PREDICTED_LABELS = "_labels"
# What check writes: a picture, and a COCO file with this description.
CONTACT_SHEET = "contact_sheet.png"
COCO_COPY = "As read by gn-plugins check"
_NOT_ASKED_FOR = "annotation files that were not asked for: left out"
_NOT_COVERED = "images and videos that these annotations do not cover: left out"


class FileKind(NamedTuple):
    """A kind of annotation file, or of list of splits."""

    name: str
    suffixes: tuple[str, ...]
    matches: Callable[[Path], object]
    # What to do with a kind that no format reads.
    remedy: str = ""
    # Whether each image has such a file of its own.
    per_image: bool = False


_KINDS: list[FileKind] = []


def register_file_kind(kind: FileKind) -> FileKind:
    """From now on, a folder with such a file is refused unless its reader uses the file.

    The kind that is registered last is asked first.
    """
    _KINDS.insert(0, kind)
    return kind


def kind_of(path: Path) -> FileKind | None:
    """Returns the kind of annotations that a file holds, by its contents."""
    suffix = path.suffix.lower()
    kinds = [kind for kind in _KINDS if suffix in kind.suffixes]
    if not kinds or not path.is_file():
        return None
    return next((kind for kind in kinds if kind.matches(path)), None)


class Inventory:
    """The visible files in and below some folders, without those that gn-plugins wrote there.

    A reader takes its files from here, and reports back with ``use`` and ``pass_over``.
    ``account_for`` then deals with the rest, in the same way for every format.

    Attributes:
        tops: The folders that were walked.
        files: The path of each file, sorted by name within each folder.
        folders: The path of each folder below the tops.
        outputs: The files and folders that gn-plugins wrote.
        annotations: The kind of each annotation file and list of splits.
    """

    def __init__(self, top: Path) -> None:
        self.tops: set[str] = set()
        self.files: list[str] = []
        self.folders: list[str] = []
        self.outputs: list[str] = []
        self.annotations: dict[Path, FileKind] = {}
        self._used: set[str] = set()
        self._reasons: dict[str, str] = {}
        self.add(top)

    def add(self, top: Path) -> None:
        """Walks a further folder, unless it is part of one that was walked."""
        if not top.is_dir() or self.tops.intersection(enclosing_folders(f"{top}/")):
            return
        first_new = len(self.files)
        # Links come last, so that a folder is known by its own name.
        starts = [str(top)]
        with_links: set[str] = set()
        for start in starts:
            self._walk(start, starts, with_links)
        if len(starts) > 1:
            self.files[first_new:] = sorted(self.files[first_new:], key=lambda p: p.split("/"))
        self.tops.add(str(top))
        copies = []
        for path in map(Path, itertools.filterfalse(is_media_name, self.files[first_new:])):
            kind = kind_of(path)
            if kind:
                self.annotations[path] = kind
                if path.suffix == ".json" and COCO_COPY in head_of(path, 100):
                    copies.append(path)
        if len(copies) < len(self.annotations):  # Alone, they are what the user means.
            for path in copies:
                self.outputs.append(str(path))
                del self.annotations[path]

    def below(self, folder: Path) -> "Inventory":
        """Returns the part within one folder. What its reader reports counts for the whole."""
        prefix = f"{folder}/"
        part = copy.copy(self)
        part.tops = {str(folder)}
        part.files = [name for name in self.files if name.startswith(prefix)]
        part.folders = [name for name in self.folders if name.startswith(prefix)]
        part.annotations = {
            path: kind for path, kind in self.annotations.items() if str(path).startswith(prefix)
        }
        return part

    def with_suffix(self, suffixes: Collection[str]) -> list[Path]:
        return [Path(name) for name in self.files if suffix_of(name) in suffixes]

    def of_kind(self, kind: FileKind) -> list[Path]:
        return [path for path, found in self.annotations.items() if found is kind]

    def media_names(self) -> Iterator[str]:
        """Yields the ``name_of`` each image and video."""
        return map(self.name_of, filter(is_media_name, self.files))

    def describe(self, path: Path) -> str:
        """Returns the name and the kind of an annotation file, for a message."""
        return f"{self.name_of(path)} ({self.annotations[path].name})"

    def name_of(self, path: str | Path) -> str:
        """Returns the path from the innermost folder that was walked, or else the whole path."""
        path = str(path)
        for folder in enclosing_folders(path):
            if folder in self.tops:
                return path[len(folder) + 1 :]
        return path

    def use(self, paths: Iterable[str | Path]) -> None:
        self._used.update(map(str, paths))

    def pass_over(self, paths: Iterable[str | Path], reason: str) -> None:
        """Records why files are not used. ``reason`` becomes the cause of a note."""
        self._reasons.update(dict.fromkeys(map(str, paths), reason))

    def assign(self, paths: Iterable[str | Path], split: str) -> None:
        """Records that files belong to another split than the one that is being read."""
        self.pass_over(paths, f"files that belong to the {split} split")

    def account_for(self, dataset: Dataset, whole: bool) -> None:
        """Adds a note to ``dataset`` for each image, video and annotation file that it lacks.

        Args:
            dataset: What the reader returned.
            whole: Whether the user gave the folder, and so all its annotations. Those that the
                reader neither used nor explained then go into ``dataset.unused``.
        """
        # A user's own reader need not report its files.
        whole = whole and bool(self._used)
        used = self._used | {record["file_name"] for record in dataset.records}
        annotations = set(map(str, self.annotations))
        self.pass_over(self.outputs, "outputs of gn-plugins: left out")
        for path in dict.fromkeys([*self.files, *self._reasons]):
            if path in used or os.path.dirname(path) in used:  # The latter is a folder of frames.
                continue
            if path in self._reasons:
                dataset.findings.note(self._reasons[path], self.name_of(path))
            elif path in annotations and whole:
                dataset.unused.append(self.describe(Path(path)))
            elif path in annotations:
                dataset.findings.note(_NOT_ASKED_FOR, self.name_of(path))
            elif is_media_name(path):
                dataset.findings.note(_NOT_COVERED, self.name_of(path))

    def _walk(self, folder: str, starts: list[str], with_links: set[str]) -> None:
        """Lists a folder, and appends the links to folders in and below it to ``starts``.

        Such a folder joins ``with_links`` and is never read again, so no link is followed twice.
        One without links may have many names, as when two splits share their images.
        """
        real = os.path.realpath(folder)
        if real in with_links:
            self.pass_over([folder], "folders that are read under another name: left out")
            return
        if folder != starts[0]:
            self.folders.append(folder)
        entries = visible_entries(folder)
        has_predictions = any(
            entry.name == "sources.json" and '"weights"' in head_of(Path(entry), 100)
            for entry in entries
        )
        known_starts = len(starts)
        for entry in entries:
            if _is_output(entry, has_predictions):
                self.outputs.append(entry.path)
            elif not is_folder(entry):
                self.files.append(entry.path)
            elif entry.path in self.tops:
                continue
            elif entry.is_symlink():
                starts.append(entry.path)
            else:
                self._walk(entry.path, starts, with_links)
        if len(starts) > known_starts:
            with_links.add(real)


def _is_output(entry: os.DirEntry[str], beside_predictions: bool) -> bool:
    if is_folder(entry):
        if beside_predictions and entry.name.endswith(_PREDICTED_LABELS):
            return True
        return any(os.path.exists(f"{entry.path}/{mark}") for mark in OUTPUT_MARKS)
    return entry.name == CONTACT_SHEET or (beside_predictions and entry.name.endswith(_PREDICTED))
