"""mmaction2's list of frame folders: a folder, its number of frames and a class index a line."""

import re
from pathlib import Path

from ..dataset import Dataset
from ..media import forward_slashes, head_of
from ..video.clips import frames_in
from .labelled.labels import Row, labelled_dataset
from .source import Source, register_format, text_lines

# The bound on its length keeps the search short on a line of another format.
_LINE = re.compile(r"(?=.{1,1000}$)(.+?)\s+(\d+)\s+(\d+)")


def _find_root(source: Source) -> Path | None:
    """Returns the folder in which the first line names a folder."""
    if not source.path.is_file():
        return None
    lines = head_of(source.path).strip().splitlines() or [""]
    match = _LINE.fullmatch(lines[0].strip())
    if not match:
        return None
    beside = source.path.parent
    roots = source.root_or(beside, beside / "rawframes", beside / "frames")
    return next((root for root in roots if (root / forward_slashes(match[1])).is_dir()), None)


@register_format(_find_root)
def read_frame_list(source: Source) -> Dataset:
    root = _find_root(source) or source.path
    findings = source.findings
    rows = []
    for line, text in text_lines(source.path):
        match = _LINE.fullmatch(text)
        if not match:
            findings.error_at(
                "needs a folder, its number of frames and one class index", line, text
            )
            continue
        name, stated_count, label = match.groups()
        folder = root / forward_slashes(name)
        if folder.is_dir() and (count := len(frames_in(folder))) != int(stated_count):
            findings.error_at(
                "the folder has another number of frames", line, f"{text}, but has {count}"
            )
        rows.append(Row(line, name, str(folder), folder.is_dir(), label))
    return labelled_dataset(source, rows, kind="video")
