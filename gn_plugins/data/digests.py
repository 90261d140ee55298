"""Short digests by which a file, or a copy of it under any name, is known again."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from xxhash import xxh3_64

from .dataset import Dataset, listing
from .media import map_in_threads, suffix_of
from .records import Record
from .remembered import files_of, remembered, stamp_of

_ROBOFLOW_NAME = re.compile(r".*/([^/]*)/([^/]+)\.rf\.[0-9a-f]{32}\.\w+")
_BLOCK_BYTES = 2**20
# Up to format 3, such a file was known by its length and by this many bytes at each end.
_TOLD_BY_THEIR_ENDS = {".jpg", ".jpeg", ".png", ".mp4", ".m4v", ".mov", ".mkv", ".webm"}
_END_BYTES = 2**14


def digest(*parts: bytes) -> int:
    """Returns a hash of the joined parts. It has 63 bits, so that it fits a tensor of int64."""
    return int.from_bytes(hashlib.blake2b(b"".join(parts), digest_size=8).digest(), "big") >> 1


def assign_keys(dataset: Dataset, source: int) -> None:
    """Sets each record's "key", by which a run knows it again even after the data has moved.

    Args:
        dataset: One training set.
        source: That set's position among the run's training sets.
    """
    occurrences: Counter[int] = Counter()
    for record in (*dataset.records, *dataset.unlabelled):
        entry = digest(listing(record))
        occurrences[entry] += 1
        record["key"] = digest(b"%d %d %d" % (source, entry, occurrences[entry]))


def file_digest(path: str | os.PathLike[str]) -> int:
    """Returns a digest of all the bytes of a file, or of all the frames in a folder."""
    hasher = xxh3_64()
    for name in files_of(os.fspath(path)):
        for block in _blocks_of(name):
            hasher.update(block)
    return hasher.intdigest() >> 1


def content_digests(dataset: Dataset) -> list[int]:
    """Returns a digest of each record's file, and keeps it in the record's "digest".

    A row of a table is known by its values and its line.
    """
    fresh = [record for record in dataset.records if "digest" not in record]
    if dataset.in_memory:
        for record in fresh:
            line = record["name"].rpartition(" ")[2]
            record["digest"] = digest(record["values"].tobytes(), line.encode())
    elif fresh:
        paths = [record["file_name"] for record in fresh]
        paths += [record["labels_file"] for record in fresh if "labels_file" in record]
        known = remembered(_digest_or_failure, paths, dataset.source, "Comparing files", 64)
        for record in fresh:
            record["stamp"], outcome = known[record["file_name"]]
            if isinstance(outcome, str):  # Whoever decodes it reports that.
                outcome = digest(os.fsencode(record["file_name"]))
            record["digest"] = outcome
            if "labels_file" in record:
                _, record["labels_digest"] = known[record["labels_file"]]
    return [record["digest"] for record in dataset.records]


def current_digest(record: Record) -> int:
    """Returns the digest of the record's file as it is now, without reading it if that is known."""
    path = record["file_name"]
    if record.get("stamp") and record["stamp"] == stamp_of(path):
        return record["digest"]
    return file_digest(path)


def identities(dataset: Dataset) -> list[set[int]]:
    """Returns for each record the digests by which a copy of it is known.

    Roboflow saves each copy of a photo anew, but keeps the photo's name before the hash.
    """
    found = []
    for record, content in zip(dataset.records, content_digests(dataset), strict=True):
        found.append({content})
        match = _ROBOFLOW_NAME.fullmatch(record["file_name"])
        if match:
            # Each class of a classifier may have a photo of the same name.
            folder = match[1] if "label" in record and "/" in record["name"] else ""
            found[-1].add(digest(os.fsencode(f"roboflow {folder}/{match[2]}")))
    return found


def format_3_identities(dataset: Dataset) -> list[set[int]]:
    """Returns ``identities`` with those that a checkpoint of format 3 has, which are inverted."""
    found = identities(dataset)
    contents: Iterable[int] = content_digests(dataset)
    if not dataset.in_memory:
        paths = [record["file_name"] for record in dataset.records]
        contents = map_in_threads(_format_3_digest, paths, "Comparing files", 256)
    for content, digests in zip(contents, found, strict=True):
        digests |= {~own for own in (content, *digests)}
    return found


def results_digest(path: str | os.PathLike[str]) -> int:
    """Returns the digest of all bytes by which results of every release name their weights."""
    return digest(*(hashlib.blake2b(block).digest() for block in _blocks_of(path)))


def _blocks_of(path: str | os.PathLike[str]) -> Iterator[bytes]:
    with open(path, "rb") as file:  # noqa: PTH123 - pathlib is slow on a million files.
        while block := file.read(_BLOCK_BYTES):
            yield block


def _digest_or_failure(path: str) -> int | str:
    try:
        return file_digest(path)
    except (OSError, ValueError):
        return "unreadable"


def _format_3_digest(path: str) -> int:
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            size = os.fstat(file.fileno()).st_size
            if size <= 2 * _END_BYTES or suffix_of(path) not in _TOLD_BY_THEIR_ENDS:
                return results_digest(path)
            tail = os.pread(file.fileno(), _END_BYTES, size - _END_BYTES)
            return digest(b"%d" % size, file.read(_END_BYTES), tail)
    except IsADirectoryError:
        frames = files_of(path)
        some = frames[:: max(len(frames) // 2, 1)]
        return digest(*(b"%d" % _format_3_digest(frame) for frame in some))
    except OSError:
        return digest(os.fsencode(path))
