"""monitor.json: one JSON line for each probed step."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..files import replacing
from .json_lines import read_steps

FILE_NAME = "monitor.json"


def read_monitor(run_folder: str | Path) -> list[dict[str, Any]]:
    """Returns the lines of a run's monitor.json in the order of their steps, or none without monitoring."""
    return list(probes_of(run_folder))


def probes_of(run_folder: str | Path) -> Iterator[dict[str, Any]]:
    """The same one at a time, for a long run."""
    return read_steps(Path(run_folder).expanduser() / FILE_NAME)


def append_probe(run_folder: Path, line: dict[str, Any]) -> None:
    with (run_folder / FILE_NAME).open("ab") as file:
        file.write(_encoded(line))
        file.flush()
        os.fsync(file.fileno())  # No later checkpoint may reach the disk before it.


def drop_probes_from(run_folder: Path, start: int) -> None:
    """Steps from the checkpoint on are probed again, and a kill may have left half a line."""
    if (run_folder / FILE_NAME).exists():
        with replacing(run_folder / FILE_NAME) as kept:
            kept.writelines(
                _encoded(line) for line in probes_of(run_folder) if line["iteration"] < start
            )


def _encoded(line: dict[str, Any]) -> bytes:
    return json.dumps(line, allow_nan=False, separators=(",", ":")).encode() + b"\n"
