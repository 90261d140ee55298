"""A bounded cache of small JPEG copies of the training files, which are slow to decode.

A reader without a cached copy makes the same pixels from the original, so no result depends on what
the cache holds.
"""

import io
import os
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from PIL import Image

from ..files import cache_folder, replacing
from .digests import digest, file_digest
from .image import read_resized

# Files by name, which are kept as a zip archive for its index and its checksums.
Copy = dict[str, bytes]

# Raise it when a copy's pixels change.
_VERSION = 1
# Each subfolder gets its share of the bound, so a miss has to add up only that one.
_SUBFOLDERS = 16
# Copies that are in use never give way. Data that outgrows the cache would replace each in turn.
_UNUSED_SECONDS = 24 * 3600
_BYTES_KEPT_FREE = 5e9
_BYTES_OF_HEADERS = 128
# Below either of these, a copy would save little.
_LEAST_SHRINKING = 2
_SMALLEST_SIDE = 600


def read_copy(
    path: str,
    settings: object,
    gigabytes: float,
    make: Callable[[float], Copy | None],
    pick: Callable[[Callable[[str], bytes]], list[bytes]],
) -> list[bytes]:
    """Returns some pictures of a file's copy, from the cache if it is there.

    Args:
        path: The original.
        settings: All else that the copy depends on.
        gigabytes: The bound of the cache.
        make: Makes the copy, given the bytes that are free. With None, the result is empty.
        pick: Takes the pictures from it, with a function from a name to the bytes.
    """
    try:
        key = digest(repr((_VERSION, file_digest(path), settings)).encode())
        entry = cache_folder() / f"copies/{key % _SUBFOLDERS:x}/{key:016x}.zip"
        with suppress(Exception), ZipFile(entry) as archive:  # It may be damaged in any way.
            entry.touch()
            return pick(archive.read)
        room = _make_room(entry.parent, gigabytes * 1e9 / _SUBFOLDERS)
    except OSError:  # If it is the original's fault, its reader says so.
        room = 0
    copy = make(room)
    if copy is None:
        return []
    if sum(len(data) + _BYTES_OF_HEADERS for data in copy.values()) <= room:
        with suppress(OSError), replacing(entry) as file, ZipFile(file, "w") as archive:
            for name, data in copy.items():
                archive.writestr(name, data)
    return pick(copy.__getitem__)


def _make_room(folder: Path, share: float) -> float:
    """Deletes unused copies if ``folder`` is half full, and returns the bytes still free."""
    folder.mkdir(0o700, parents=True, exist_ok=True)  # The originals may be private.
    entries = {entry: entry.stat() for entry in folder.glob("*.zip")}
    room = share - sum(status.st_size for status in entries.values())
    for entry, status in entries.items():
        if room < share / 2 and time.time() - status.st_mtime > _UNUSED_SECONDS:
            entry.unlink()
            room += status.st_size
    if not os.access(folder, os.W_OK):
        return 0
    return min(room, shutil.disk_usage(folder).free - _BYTES_KEPT_FREE)


def to_jpeg(picture: Image.Image, **options: Any) -> bytes:
    """Returns the bytes of a JPEG file, with Pillow's ``options``."""
    file = io.BytesIO()
    picture.save(file, "JPEG", **options)
    return file.getvalue()


def from_jpeg(encoded: bytes) -> Image.Image:
    return Image.open(io.BytesIO(encoded), formats=["JPEG"])


def is_worth_copying(size: Sequence[int], side: int) -> bool:
    """Whether an image of ``size`` is much larger than the short ``side`` that training needs."""
    return side > 0 and min(size) >= max(_LEAST_SHRINKING * side, _SMALLEST_SIDE)


def read_small_copy(
    path: str,
    size: tuple[int, int] | None,
    value_range: Sequence[float],
    side: int,
    gigabytes: float,
) -> Image.Image:
    """Like ``read_picture``, but shrunk to a short ``side``, through a cache of ``gigabytes``."""

    def new_size(height: int, width: int) -> tuple[int, int]:
        scale = side / min(height, width)
        return round(scale * height), round(scale * width)

    def make(_room: float) -> Copy:
        picture, _ = read_resized(path, size, value_range, new_size, draft_side=side)
        return {"image": to_jpeg(picture, quality=95, subsampling=0)}

    settings = (size, tuple(value_range), side)
    return from_jpeg(*read_copy(path, settings, gigabytes, make, lambda read: [read("image")]))
