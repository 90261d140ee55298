"""Tell images and videos by their names, and find them on disk."""

# pathlib is several times slower, which shows on lists of a million files.
# ruff: noqa: PTH112, PTH113, PTH116, PTH118, PTH208

import os
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache
from pathlib import Path

from ..errors import InputError

IMAGE_SUFFIXES = frozenset(
    {
        ".jpg",
        ".jpeg",
        ".jfif",
        ".png",
        ".bmp",
        ".gif",
        ".tif",
        ".tiff",
        ".webp",
        ".ppm",
        ".pgm",
        ".avif",
    }
    | {".jpe", ".jif", ".pjpeg", ".pjp", ".mpo", ".apng", ".pbm", ".pnm", ".heic", ".heif", ".hif"}
    | {".jp2", ".j2k", ".jpx", ".jpf"}
)
VIDEO_SUFFIXES = frozenset(
    {
        ".mp4",
        ".m4v",
        ".mov",
        ".mkv",
        ".webm",
        ".avi",
        ".mpg",
        ".mpeg",
        ".wmv",
        ".flv",
        ".ogv",
        ".3gp",
    }
    | {".ts", ".mts", ".m2ts", ".mxf"}
)
MEDIA_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES
_SYSTEM_NAMES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "Thumbs.db", "desktop.ini"}


def suffix_of(name: str) -> str:
    return name[name.rfind(".") :].lower() if "." in name else ""


def is_media_name(name: str) -> bool:
    return suffix_of(name) in MEDIA_SUFFIXES


def files_with(suffixes: Collection[str], folder: str | Path) -> tuple[list[Path], list[Path]]:
    """The visible files in and below a folder, sorted: those with one of the suffixes, and the others."""
    paths = [Path(path) for path in visible_files(str(folder))]
    return [p for p in paths if suffix_of(p.name) in suffixes], [
        p for p in paths if suffix_of(p.name) not in suffixes
    ]


def visible_entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            visible = [
                e for e in entries if not e.name.startswith(".") and e.name not in _SYSTEM_NAMES
            ]
    except OSError as error:
        raise InputError(f"{folder}: cannot be listed ({error.strerror})") from None
    return sorted(visible, key=lambda entry: entry.name)


def visible_files(folder: str, ancestors: tuple[str, ...] = ()) -> Iterator[str]:
    """Follows links, but not back into a folder that is being read."""
    real = os.path.realpath(folder)
    if real in ancestors:
        return
    for entry in visible_entries(folder):
        if is_folder(entry):
            yield from visible_files(entry.path, (*ancestors, real))
        else:
            yield entry.path


def head_of(path: Path, size: int = 2**16) -> str:
    """Returns the start of a file, as evidence of its format."""
    with path.open("rb") as file:
        return file.read(size).decode("utf-8-sig", "replace")


def ends_of(path: Path, size: int = 2**16) -> str:
    """Returns the start and the end of a file, for a format whose sections come in any order."""
    with path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - size, size))
        return head_of(path, size) + file.read().decode("utf-8", "replace")


def starts_like(pattern: str, size: int = 2**12) -> Callable[[Path], bool]:
    """Returns a test of whether a regular expression is found in a file's first ``size`` bytes."""
    expression = re.compile(pattern)
    return lambda path: expression.search("\n".join(head_of(path, size).splitlines())) is not None


def is_folder(entry: os.DirEntry[str]) -> bool:
    # Unlike DirEntry.is_dir, isdir does not raise on a link that points at itself.
    return os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()


def locate(root: str, name: str, suffixes: frozenset[str] = MEDIA_SUFFIXES) -> tuple[str, bool]:
    """The absolute path of a listed name, and whether a file is there.

    The list may come from a system with other separators, or that stores accents another way. A name
    without an extension stands for the one file that has it with one of ``suffixes``.
    """
    forward = name.replace("\\", "/")
    spellings = [name] if forward == name else [name, forward]
    if not name.isascii():
        spellings += [unicodedata.normalize("NFC", forward), unicodedata.normalize("NFD", forward)]
        spellings.append(forward.replace("\N{NO-BREAK SPACE}", " "))
    for spelling in spellings:
        path = _joined(root, spelling)
        if os.path.isfile(path):
            return path, True
    path = _joined(root, forward)
    folder, stem = os.path.split(path)
    if not is_media_name(name) and os.path.isdir(folder):
        found = [
            own
            for own in _by_stem(folder, os.stat(folder).st_mtime_ns).get(stem, ())
            if suffix_of(own) in suffixes
        ]
        if len(found) == 1:
            return os.path.join(folder, found[0]), True
    return path, False


@lru_cache(8)
def _by_stem(folder: str, _changed: int) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for name in filter(is_media_name, os.listdir(folder) if os.access(folder, os.R_OK) else ()):
        names.setdefault(name.rpartition(".")[0], []).append(name)
    return names


def locate_clip(root: str, name: str) -> tuple[str, bool]:
    """Like ``locate``, for a name that may also be that of a folder of frames."""
    path, exists = locate(root, name)
    if exists or path == root or not os.path.isdir(path):
        return path, exists
    return path, any(suffix_of(entry.name) in IMAGE_SUFFIXES for entry in visible_entries(path))


def names_a_file(root: str, name: str) -> bool:
    return is_media_name(name) or locate(root, name)[1]


def _joined(root: str, name: str) -> str:
    path = os.path.join(root, name)
    # Only the file system knows where ".." leads after a link.
    return os.path.realpath(path) if "../" in name else os.path.normpath(path)
