"""Short digests by which a file, or a copy of it under any name, is known again."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

from ..progress import progress
from .dataset import listing
from .media import suffix_of
from .records import Record
from .video.frame_folder import frames_in

# In these, a change anywhere also changes the length, or a checksum or index at one end.
_TOLD_BY_THEIR_ENDS = {".jpg", ".jpeg", ".png", ".mp4", ".m4v", ".mov", ".mkv", ".webm"}
_ROBOFLOW_NAME = re.compile(r".*/([^/]*)/([^/]+)\.rf\.[0-9a-f]{32}\.\w+")
_END, _BLOCK, _FILES_A_TASK = 2**14, 2**20, 256


def digest(*parts: bytes) -> int:
    """63 bits, so that it fits a tensor of int64."""
    return int.from_bytes(hashlib.blake2b(b"".join(parts), digest_size=8).digest(), "big") >> 1


def assign_keys(records: Sequence[Record], source: int) -> None:
    """Give each record of a run's training set number ``source`` a key that holds when the data moves."""
    met: Counter[int] = Counter()
    for record in records:
        alike = digest(listing(record))
        met[alike] += 1
        record["key"] = digest(b"%d %d %d" % (source, alike, met[alike]))


def content_digests(records: Sequence[Record]) -> list[int]:
    """One for each record, which keeps it. A row of a table is known by its values and its line."""
    fresh = [record for record in records if "digest" not in record]
    tasks = [fresh[start : start + _FILES_A_TASK] for start in range(0, len(fresh), _FILES_A_TASK)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        digests = chain.from_iterable(pool.map(lambda task: [*map(_of_record, task)], tasks))
        for value, record in zip(
            progress(digests, "Comparing files", total=len(fresh)), fresh, strict=True
        ):
            record["digest"] = value
    return [record["digest"] for record in records]


def identities(records: Sequence[Record]) -> list[set[int]]:
    """Returns for each record the digests by which a copy of it is known.

    Roboflow saves each copy of a photo anew, but keeps the photo's name before the hash.
    """
    found = []
    for record, content in zip(records, content_digests(records), strict=True):
        found.append({content})
        if match := _ROBOFLOW_NAME.fullmatch(record["file_name"]):
            # Each class of a classifier may have a photo of the same name.
            folder = match[1] if "label" in record and "/" in record["name"] else ""
            found[-1].add(digest(os.fsencode(f"roboflow {folder}/{match[2]}")))
    return found


def file_digest(path: str | os.PathLike[str]) -> int:
    with open(path, "rb") as file:  # noqa: PTH123 - pathlib is slow on a million files.
        size = os.fstat(file.fileno()).st_size
        if size > 2 * _END and suffix_of(os.fspath(path)) in _TOLD_BY_THEIR_ENDS:
            return digest(b"%d" % size, file.read(_END), os.pread(file.fileno(), _END, size - _END))
        return digest(
            *(hashlib.blake2b(block).digest() for block in iter(lambda: file.read(_BLOCK), b""))
        )


def _of_record(record: Record) -> int:
    if "values" in record:
        return digest(record["values"].tobytes(), record["name"].rpartition(" ")[2].encode())
    try:
        return file_digest(record["file_name"])
    except IsADirectoryError:
        frames = frames_in(record["file_name"])
        return digest(*(b"%d" % file_digest(path) for path in frames[:: max(len(frames) // 2, 1)]))
    except OSError:  # Whoever decodes it reports that.
        return digest(os.fsencode(record["file_name"]))
