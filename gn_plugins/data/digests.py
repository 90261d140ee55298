"""Short digests by which a file, or a copy of it under any name, is known again."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Sequence

from .dataset import listing
from .media import map_in_threads, suffix_of
from .records import Record
from .video.clips import frames_in

# In these, a change anywhere also changes the length, or a checksum or index at one end.
_TOLD_BY_THEIR_ENDS = {".jpg", ".jpeg", ".png", ".mp4", ".m4v", ".mov", ".mkv", ".webm"}
_ROBOFLOW_NAME = re.compile(r".*/([^/]*)/([^/]+)\.rf\.[0-9a-f]{32}\.\w+")
_END_BYTES = 2**14
_BLOCK_BYTES = 2**20


def digest(*parts: bytes) -> int:
    """Returns a hash of the joined parts. It has 63 bits, so that it fits a tensor of int64."""
    return int.from_bytes(hashlib.blake2b(b"".join(parts), digest_size=8).digest(), "big") >> 1


def assign_keys(records: Sequence[Record], source: int) -> None:
    """Sets each record's "key", by which a run knows it again even after the data has moved.

    Args:
        records: Those of one training set.
        source: That set's position among the run's training sets.
    """
    occurrences: Counter[int] = Counter()
    for record in records:
        entry = digest(listing(record))
        occurrences[entry] += 1
        record["key"] = digest(b"%d %d %d" % (source, entry, occurrences[entry]))


def content_digests(records: Sequence[Record]) -> list[int]:
    """Returns a digest of each record's file, and keeps it in the record's "digest".

    A row of a table is known by its values and its line.
    """
    fresh = [record for record in records if "digest" not in record]
    digests = map_in_threads(_record_digest, fresh, "Comparing files", batch_size=256)
    for value, record in zip(digests, fresh, strict=True):
        record["digest"] = value
    return [record["digest"] for record in records]


def identities(records: Sequence[Record]) -> list[set[int]]:
    """Returns for each record the digests by which a copy of it is known.

    Roboflow saves each copy of a photo anew, but keeps the photo's name before the hash.
    """
    found = []
    for record, content in zip(records, content_digests(records), strict=True):
        found.append({content})
        match = _ROBOFLOW_NAME.fullmatch(record["file_name"])
        if match:
            # Each class of a classifier may have a photo of the same name.
            folder = match[1] if "label" in record and "/" in record["name"] else ""
            found[-1].add(digest(os.fsencode(f"roboflow {folder}/{match[2]}")))
    return found


def file_digest(path: str | os.PathLike[str]) -> int:
    """Returns a digest of a file's contents. Of most images and videos, only the ends are read."""
    with open(path, "rb") as file:  # noqa: PTH123 - pathlib is slow on a million files.
        size = os.fstat(file.fileno()).st_size
        if size > 2 * _END_BYTES and suffix_of(os.fspath(path)) in _TOLD_BY_THEIR_ENDS:
            tail = os.pread(file.fileno(), _END_BYTES, size - _END_BYTES)
            return digest(b"%d" % size, file.read(_END_BYTES), tail)
        blocks = iter(lambda: file.read(_BLOCK_BYTES), b"")
        return digest(*(hashlib.blake2b(block).digest() for block in blocks))


def _record_digest(record: Record) -> int:
    if "values" in record:
        return digest(record["values"].tobytes(), record["name"].rpartition(" ")[2].encode())
    try:
        return file_digest(record["file_name"])
    except IsADirectoryError:
        frames = frames_in(record["file_name"])
        return digest(*(b"%d" % file_digest(path) for path in frames[:: max(len(frames) // 2, 1)]))
    except OSError:  # Whoever decodes it reports that.
        return digest(os.fsencode(record["file_name"]))
