"""The rows that every kind of labelled source comes down to."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ...media import locate


class Row(NamedTuple):
    line: int  # 0 in a folder
    name: str
    path: str
    exists: bool
    label: str


def located_rows(
    listed: Sequence[tuple[int, str, str]], file: Path, root: Path | None
) -> list[Row]:
    """From each line, name and label of ``file``. Without ``root``, the files may be in a folder near it."""
    folders = (
        [root]
        if root
        else [file.parent, *(path for top in file.parents[:2] for path in sorted(top.glob("*/")))]
    )
    holding = [
        str(own) for own in folders if any(locate(str(own), name)[1] for _, name, _ in listed[:5])
    ]
    # Two folders with the same names, such as a resized copy, are for the user to choose from.
    top = holding[0] if len(set(holding)) == 1 else str(folders[0])
    return [Row(line, name, *locate(top, name), label) for line, name, label in listed]
