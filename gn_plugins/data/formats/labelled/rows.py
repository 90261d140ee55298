"""The rows that every kind of labelled source comes down to."""

from typing import NamedTuple


class Row(NamedTuple):
    line: int  # 0 in a folder
    name: str
    path: str
    exists: bool
    label: str
