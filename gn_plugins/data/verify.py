"""Decodes a dataset's files ahead of a run, and remembers the outcome while they are unchanged."""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import InputError, UnreadableFile
from ..files import cache_folder, read_json, write_json
from ..progress import progress
from .dataset import Dataset
from .image import QUARTER_TURNS, inspect_image, size_mismatch
from .video.clips import probe_video

BAD_FILES = "files that are missing or unreadable; fix them, check --root, or add --skip-bad"
# The reason that a file is bad, or [width, height, EXIF orientation or frames].
Outcome = str | list[int]
_CHUNK = 512


def verify_files(dataset: Dataset) -> None:
    """Decode every file, set the bad ones aside, and give each record of a labelled file its size."""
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
        upright = (height, width) if detail in QUARTER_TURNS else (width, height)
        recorded = (record.setdefault("width", upright[0]), record.setdefault("height", upright[1]))
        if recorded not in (upright, (width, height)):
            bad[index] = size_mismatch(upright, recorded)
        elif (
            detail != 1
            and dataset.kind == "coco"
            and (upright == (width, height) or "measured" in record)
        ):
            cause = (
                "images rotated by EXIF: annotations are taken to refer to the picture as displayed"
            )
            dataset.findings.note(cause, record["name"])
    dataset.set_aside(bad)


def report_skipped(dataset: Dataset) -> None:
    for name, reason in dataset.skipped:
        dataset.findings.error(BAD_FILES, f"{name}: {reason}")


def _inspect_all(dataset: Dataset) -> dict[str, Outcome]:
    cache_file = cache_folder() / "checks" / hashlib.sha256(os.fsencode(dataset.source)).hexdigest()
    cached: dict[str, Any] = {}
    with suppress(OSError, InputError):
        cached = read_json(cache_file)
    stamps = {record["file_name"]: _stamp(record["file_name"]) for record in dataset.records}
    outcomes = {
        path: cached[path][1]
        for path, stamp in stamps.items()
        if path in cached and cached[path][0] == stamp
    }
    stale = [path for path in stamps if path not in outcomes]
    try:
        _inspect_in_parallel(stale, dataset.kind, outcomes)
    finally:
        # Failures are tried again, as their cause may lie outside the file. The cache is only a saving.
        good = {
            path: (stamps[path], outcome)
            for path, outcome in outcomes.items()
            if not isinstance(outcome, str)
        }
        if stale:
            with suppress(OSError):
                write_json(cache_file, good)
    return outcomes


def _inspect_in_parallel(paths: Sequence[str], kind: str, outcomes: dict[str, Outcome]) -> None:
    # Pillow and PyAV decode without the interpreter's lock, so threads are enough.
    with (
        ThreadPoolExecutor(os.cpu_count()) as pool,
        progress(None, "Checking files", total=len(paths)) as bar,
    ):
        for start in range(0, len(paths), _CHUNK):
            chunk = paths[start : start + _CHUNK]
            for path, outcome in zip(
                chunk, pool.map(_inspect, chunk, [kind] * len(chunk)), strict=True
            ):
                outcomes[path] = outcome
                bar.update()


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
