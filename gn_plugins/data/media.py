"""Tells images and videos by their names, finds them on disk, and works through many at once."""

# pathlib is several times slower, which shows on lists of a million files.
# ruff: noqa: PTH112, PTH113, PTH116, PTH118, PTH208

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import TypeVar

from ..errors import InputError
from ..progress import progress

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".jpe", ".jif", ".pjpeg", ".pjp", ".mpo", ".png", ".apng", ".gif"}
    | {".bmp", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm", ".pnm"}
    | {".avif", ".heic", ".heif", ".hif", ".jp2", ".j2k", ".jpx", ".jpf"}
)
VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".wmv", ".flv", ".ogv", ".3gp"}
    | {".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".mxf"}
)
MEDIA_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES
MEDIA_SUFFIX_PATTERN = "|".join(map(re.escape, sorted(MEDIA_SUFFIXES)))
_SYSTEM_NAMES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "Thumbs.db", "desktop.ini"}


def suffix_of(name: str) -> str:
    """Returns a name's extension in lower case and with its dot, or "" if it has none."""
    if "." in name:
        return name[name.rfind(".") :].lower()
    return ""


def natural_key(name: str) -> str:
    """Returns a sort key by which frame 9 comes before frame 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def normalized(path: Path) -> Path:
    """Returns the path without "..", and without following links."""
    return Path(os.path.normpath(path))


def enclosing_folders(path: str) -> Iterator[str]:
    """Yields the folders above a path, from the innermost outwards."""
    while path := path.rpartition("/")[0]:
        yield path


def forward_slashes(name: str) -> str:
    """Returns a path that may have been written on Windows with this system's separators."""
    return name.replace("\\", "/")


def is_media_name(name: str) -> bool:
    return suffix_of(name) in MEDIA_SUFFIXES


def visible_entries(folder: str) -> list[os.DirEntry[str]]:
    """Returns what a folder holds, sorted by name, without hidden files and those of the system."""
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(f"{folder}: cannot be listed ({error.strerror})") from None
    return [entry for entry in entries if entry.name[0] != "." and entry.name not in _SYSTEM_NAMES]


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
    if entry.is_symlink():
        return os.path.isdir(entry.path)
    return entry.is_dir()


def locate(root: str, name: str) -> tuple[str, bool]:
    """Finds a listed file, although the list may have other separators or store accents otherwise.

    Args:
        root: The folder that the name starts from.
        name: Without an extension, it stands for the one image or video of that name.

    Returns:
        The absolute path, and whether a file is there.
    """
    forward = forward_slashes(name)
    spellings = [name, forward]
    if not name.isascii():
        spellings += [unicodedata.normalize("NFC", forward), unicodedata.normalize("NFD", forward)]
        spellings.append(forward.replace("\N{NO-BREAK SPACE}", " "))
    for spelling in dict.fromkeys(spellings):
        path = _joined(root, spelling)
        if os.path.isfile(path):
            return path, True
    path = _joined(root, forward)
    folder, stem = os.path.split(path)
    if not is_media_name(name) and os.path.isdir(folder):
        found = _media_by_stem(folder, os.stat(folder).st_mtime_ns).get(stem, ())
        if len(found) == 1:
            return os.path.join(folder, found[0]), True
    return path, False


@lru_cache(8)
def _media_by_stem(folder: str, _changed: int) -> dict[str, list[str]]:
    names = defaultdict(list)
    if os.access(folder, os.R_OK):
        for name in filter(is_media_name, os.listdir(folder)):
            names[name.rpartition(".")[0]].append(name)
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
    if "../" in name:
        return os.path.realpath(path)
    return os.path.normpath(path)


def map_in_threads(
    function: Callable[[_Item], _Result], items: Sequence[_Item], title: str, batch_size: int = 1
) -> Iterator[_Result]:
    """Yields the result for each item in order, under a progress bar.

    Threads are enough, since hashlib, Pillow and PyAV work without the interpreter's lock.

    Args:
        function: Reads the file of one item.
        items: Its arguments.
        title: Of the progress bar.
        batch_size: How many items a thread takes at a time.
    """
    batches = (items[start : start + batch_size] for start in range(0, len(items), batch_size))
    with (
        ThreadPoolExecutor(os.cpu_count()) as pool,
        progress(None, title, total=len(items)) as bar,
    ):
        # A few at a time, since each waiting task takes memory, and Ctrl-C may wait for them.
        while tasks := list(islice(batches, 512)):
            for results in pool.map(lambda batch: list(map(function, batch)), tasks):
                yield from results
                bar.update(len(results))
