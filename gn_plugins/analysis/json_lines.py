"""Reads a file with one JSON object a step, which a run may be writing at this moment."""

import codecs
import json
import logging
from collections.abc import Iterator
from pathlib import Path

from ..errors import capped
from ..files import Json, not_utf8_error

logger = logging.getLogger(__name__)


def read_steps(path: Path) -> Iterator[Json]:
    """Yields each line that has an "iteration", and warns of the damaged ones.

    Half a last line is no fault, and a missing file has no lines.
    """
    if not path.exists():
        return
    damaged = []
    with path.open("rb") as file:
        if file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            raise not_utf8_error(path, 1)
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            try:
                step = json.loads(line)
            except (ValueError, RecursionError):
                step = None
            if isinstance(step, dict) and isinstance(step.get("iteration"), int):
                yield step
            elif line.strip() and line.endswith("\n"):
                damaged.append(number)
    if damaged:
        logger.warning(f"{path}: all was read but the damaged lines {capped(damaged)}.")
