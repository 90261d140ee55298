"""Remembers what was found out about a dataset's files, until they change."""

import hashlib
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from ..errors import InputError
from ..files import Json, cache_folder, read_json, write_json
from .media import map_in_threads
from .video.clips import frames_in

Stamp = list[int] | None


def files_of(path: str) -> list[str]:
    """Returns the path itself, or the frames of a video that is kept as a folder."""
    if os.path.isdir(path):  # noqa: PTH112 - pathlib is slow on a million files.
        return frames_in(path)
    return [path]


def stamp_of(path: str) -> Stamp:
    """Returns a file's size and times. A copy may keep its original's mtime, but not its ctime."""
    try:
        statuses = list(map(os.stat, files_of(path)))
    except (OSError, ValueError):
        return None
    times = [(own.st_size, own.st_mtime_ns, own.st_ctime_ns) for own in statuses]
    return list(map(sum, zip(*times, strict=True)))


def remembered(
    read: Callable[[str], Any], paths: Iterable[str], source: str, title: str, batch_size: int = 1
) -> dict[str, tuple[Stamp, Any]]:
    """Returns the stamp and the outcome of each path, and reads only those that have changed.

    Args:
        read: Returns plain data. A string is the reason for a failure, and is not remembered, as
            its cause may lie outside the file.
        paths: The files.
        source: The dataset that they belong to.
        title: Names the work, in the cache and on the progress bar.
        batch_size: How many files a thread takes at a time.
    """
    name = hashlib.sha256(os.fsencode(title + source)).hexdigest()
    cache_file = cache_folder() / "checks" / name
    entries: Json = {}
    with suppress(OSError, InputError):
        entries = read_json(cache_file)
    stamps = {path: stamp_of(path) for path in paths}
    stale = [path for path in stamps if path not in entries or entries[path][0] != stamps[path]]
    try:
        for outcome, path in zip(
            map_in_threads(read, stale, title, batch_size), stale, strict=True
        ):
            entries[path] = (stamps[path], outcome)
    finally:
        if stale:
            good = {path: own for path, own in entries.items() if not isinstance(own[1], str)}
            with suppress(OSError):  # The cache is only a saving.
                write_json(cache_file, good)
    return {path: entries[path] for path in stamps}
