"""Decodes a dataset's files ahead of a run, and remembers the outcome until they change."""

import hashlib
import os
from contextlib import suppress
from functools import partial
from pathlib import Path

from ..errors import InputError, UnreadableFile
from ..files import Json, cache_folder, read_json, write_json
from .dataset import Dataset
from .image import inspect_image, size_mismatch, turned_size
from .media import map_in_threads
from .video.clips import probe_video

BAD_FILES = "files that are missing or unreadable; fix them, check --root, or add --skip-bad"
_ROTATED = "images rotated by EXIF: annotations are taken to refer to the picture as displayed"
# The reason that a file is bad, or [width, height, EXIF orientation or frames].
Outcome = str | list[int]


def verify_files(dataset: Dataset) -> None:
    """Decodes every file, moves the bad ones to ``dataset.skipped``, and gives the rest a size."""
    if dataset.in_memory:
        return
    outcomes = _inspect_all(dataset)
    bad = {}
    for index, record in enumerate(dataset.records):
        outcome = outcomes[record["file_name"]]
        if isinstance(outcome, str):
            bad[index] = outcome
            continue
        width, height, detail = outcome
        if dataset.kind == "video":
            record.update({"width": width, "height": height, "frames": detail})
            continue
        stored = (width, height)
        upright = turned_size(stored, detail)
        recorded = (record.setdefault("width", upright[0]), record.setdefault("height", upright[1]))
        is_ambiguous = upright == stored or "measured" in record
        if recorded not in (upright, stored):
            bad[index] = size_mismatch(upright, recorded)
        elif detail != 1 and dataset.kind == "coco" and is_ambiguous:
            dataset.findings.note(_ROTATED, record["name"])
    dataset.set_aside(bad)


def report_skipped(dataset: Dataset) -> None:
    """Turns each of ``dataset.skipped`` into an error among the dataset's findings."""
    for name, reason in dataset.skipped:
        dataset.findings.error(BAD_FILES, f"{name}: {reason}")


def _inspect_all(dataset: Dataset) -> dict[str, Outcome]:
    cache_file = cache_folder() / "checks" / hashlib.sha256(os.fsencode(dataset.source)).hexdigest()
    cached: Json = {}
    with suppress(OSError, InputError):
        cached = read_json(cache_file)
    stamps = {record["file_name"]: _stamp(record["file_name"]) for record in dataset.records}
    entries = {
        path: cached[path] for path in stamps if path in cached and cached[path][0] == stamps[path]
    }
    stale = [path for path in stamps if path not in entries]
    inspect = partial(_inspect, kind=dataset.kind)
    try:
        for outcome, path in zip(
            map_in_threads(inspect, stale, "Checking files"), stale, strict=True
        ):
            entries[path] = (stamps[path], outcome)
    finally:
        # Failures are tried again, as their cause may lie outside the file.
        good = {path: entry for path, entry in entries.items() if not isinstance(entry[1], str)}
        if stale:
            with suppress(OSError):  # The cache is only a saving.
                write_json(cache_file, good)
    return {path: outcome for path, (_, outcome) in entries.items()}


def _inspect(path: str, kind: str) -> Outcome:
    try:
        if kind != "video":
            return list(inspect_image(path))
        video = probe_video(path, decode=True)
        return [video.width, video.height, video.frames]
    except UnreadableFile as error:
        return error.reason


def _stamp(path: str) -> list[int] | None:
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
