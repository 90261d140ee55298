"""The rows that every kind of labelled source comes down to, and their problems."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from ..errors import InputError, capped

_MAX_QUOTED_LENGTH = 80


class Row(NamedTuple):
    line: int  # 0 in a folder
    name: str
    path: str
    exists: bool
    label: str


class Problems:
    """Collects what is wrong with a source, to report it in one message, grouped by cause."""

    def __init__(self, source: Path) -> None:
        self._source = source
        self._places: defaultdict[str, list[str]] = defaultdict(list)

    def add(self, cause: str, line: int, text: str) -> None:
        shown = repr(text if len(text) <= _MAX_QUOTED_LENGTH else text[:_MAX_QUOTED_LENGTH] + "...")
        self._places[cause].append(f"line {line} ({shown})" if line else shown)

    def raise_if_any(self) -> None:
        groups = [f"{cause}: {capped(places)}" for cause, places in self._places.items()]
        if groups:
            raise InputError(f"{self._source}: " + capped(groups, separator="\n  "))
