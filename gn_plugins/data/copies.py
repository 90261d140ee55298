"""A bounded cache of small JPEG copies of the training files, which are slow to decode.

A reader without a cached copy makes the same pixels from the original, so no result depends on what
the cache holds.
"""

import io
import math
import os
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from PIL import Image

from ..files import cache_folder
from .digests import current_digest, digest
from .image import read_resized
from .records import Record

# Files by name, which are kept as a zip archive for its index and its checksums.
Copy = dict[str, bytes]

# Raise it when a copy's pixels change.
_VERSION = 2
# The cache is searched once in this time. In between, a tally counts what is added to it.
_SECONDS_BETWEEN_SWEEPS = 600
_BYTES_A_TALLY_MARK = 2**10
# Copies that are in use never give way. Data that outgrows the cache would replace each in turn.
_UNUSED_SECONDS = 24 * 3600
_BYTES_KEPT_FREE = 5e9
_BYTES_OF_HEADERS = 128
# Below either of these, a copy would save little.
_LEAST_SHRINKING = 2
_SMALLEST_SIDE = 600


def read_copy(
    record: Record,
    settings: object,
    gigabytes: float,
    make: Callable[[float], Copy | None],
    pick: Callable[[Callable[[str], bytes]], list[bytes]],
) -> list[bytes]:
    """Returns some pictures of a file's copy, from the cache if it is there.

    Args:
        record: Names the original.
        settings: All else that the copy depends on.
        gigabytes: The bound of the cache.
        make: Makes the copy, given the bytes that are free. With None, the result is empty.
        pick: Takes the pictures from it, with a function from a name to the bytes.
    """
    folder = cache_folder() / "copies"
    tally = folder / f"{int(time.time() // _SECONDS_BETWEEN_SWEEPS)}.tally"
    try:
        key = digest(repr((_VERSION, current_digest(record), settings)).encode())
        entry = folder / f"{key:016x}.zip"
        with suppress(Exception), ZipFile(entry) as archive:  # It may be half written, or damaged.
            entry.touch()
            return pick(archive.read)
        room = _room_left(tally, gigabytes * 1e9)
    except OSError:  # If it is the original's fault, its reader says so.
        room = 0
    copy = make(room)
    if copy is None:
        return []
    size = sum(len(data) + _BYTES_OF_HEADERS for data in copy.values())
    if size <= room:
        with suppress(OSError), ZipFile(entry, "w") as archive:
            _add_to(tally, size)
            for name, data in copy.items():
                archive.writestr(name, data)
    return pick(copy.__getitem__)


def _room_left(tally: Path, bound: float) -> float:
    """Returns the bytes that are free. The length of ``tally`` stands for those in use."""
    if not tally.exists():
        _sweep(tally, bound)
    if not os.access(tally, os.W_OK):
        return 0
    room = bound - tally.stat().st_size * _BYTES_A_TALLY_MARK
    return min(room, shutil.disk_usage(tally).free - _BYTES_KEPT_FREE)


def _sweep(tally: Path, bound: float) -> None:
    """Deletes unused copies while the cache is over half full, and starts ``tally`` anew."""
    folder = tally.parent
    folder.mkdir(0o700, parents=True, exist_ok=True)  # The originals may be private.
    for earlier in set(folder.glob("*.tally")) - {tally}:
        earlier.unlink(missing_ok=True)
    entries = {entry: entry.stat() for entry in folder.rglob("*.zip")}
    used = sum(status.st_size for status in entries.values())
    for entry, status in entries.items():
        if used > bound / 2 and time.time() - status.st_mtime > _UNUSED_SECONDS:
            entry.unlink(missing_ok=True)
            used -= status.st_size
    tally.write_bytes(bytes(math.ceil(used / _BYTES_A_TALLY_MARK)))


def _add_to(tally: Path, size: int) -> None:
    with tally.open("ab") as file:  # Any number of processes may append at once.
        file.write(bytes(math.ceil(size / _BYTES_A_TALLY_MARK)))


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
    record: Record,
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
        picture, _ = read_resized(record["file_name"], size, value_range, new_size, draft_side=side)
        return {"image": to_jpeg(picture, quality=95, subsampling=0)}

    settings = (size, tuple(value_range), side)
    return from_jpeg(*read_copy(record, settings, gigabytes, make, lambda read: [read("image")]))
