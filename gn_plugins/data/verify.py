"""Decodes a dataset's files ahead of a run, and remembers the outcome until they change."""

from functools import partial

from ..errors import UnreadableFile
from .dataset import Dataset
from .image import inspect_image, size_mismatch, turned_size
from .remembered import remembered
from .video.clips import probe_video

BAD_FILES = "files that are missing or unreadable; fix them, check --root, or add --skip-bad"
_ROTATED = "images rotated by EXIF: annotations are taken to refer to the picture as displayed"
# The reason that a file is bad, or [width, height, EXIF orientation or frames].
Outcome = str | list[int]


def verify_files(dataset: Dataset) -> None:
    """Decodes every file, moves the bad ones to ``dataset.skipped``, and gives the rest a size."""
    if dataset.in_memory:
        return
    paths = (record["file_name"] for record in dataset.records)
    inspect = partial(_inspect, kind=dataset.kind)
    outcomes = remembered(inspect, paths, dataset.source, "Checking files")
    bad = {}
    for index, record in enumerate(dataset.records):
        _, outcome = outcomes[record["file_name"]]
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


def _inspect(path: str, kind: str) -> Outcome:
    try:
        if kind != "video":
            return list(inspect_image(path))
        video = probe_video(path, decode=True)
        return [video.width, video.height, video.frames]
    except UnreadableFile as error:
        return error.reason
