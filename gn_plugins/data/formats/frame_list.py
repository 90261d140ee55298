"""mmaction2's list of frame folders: a folder, its number of frames and a class index on each line."""

import re
from pathlib import Path

from ..dataset import Dataset
from ..findings import Findings
from ..media import head_of
from ..video.frame_folder import frames_in
from .labelled.labels import list_classes
from .labelled.reader import labelled_dataset
from .labelled.rows import Row
from .source import Source, register_format, text_lines

_LINE = re.compile(r"(.+?)\s+(\d+)\s+(\d+)")


def _root(source: Source) -> Path | None:
    """The folder in which the first line names a folder."""
    first = (
        next(iter(head_of(source.path).strip().splitlines()), "").strip()
        if source.path.is_file()
        else ""
    )
    if len(first) > 1000 or not (match := _LINE.fullmatch(first)):
        return None
    beside = source.path.parent
    roots = [source.root] if source.root else [beside, beside / "rawframes", beside / "frames"]
    return next((root for root in roots if (root / match[1].replace("\\", "/")).is_dir()), None)


@register_format(lambda source: _root(source) is not None)
def read_frame_list(source: Source) -> Dataset:
    root, rows, findings = _root(source) or source.path, [], Findings(source.name)
    for line, text in text_lines(source.path):
        if len(text) > 1000 or not (match := _LINE.fullmatch(text)):
            findings.error_at(
                "needs a folder, its number of frames and one class index", line, text
            )
            continue
        folder = root / match[1].replace("\\", "/")
        if folder.is_dir() and (count := len(frames_in(folder))) != int(match[2]):
            findings.error_at(
                "the folder has another number of frames", line, f"{text}, but has {count}"
            )
        rows.append(Row(line, match[1], str(folder), folder.is_dir(), match[3]))
    classes, indices, numbered = list_classes(rows, findings)
    return labelled_dataset(source, rows, classes, indices, numbered, "video")
