"""monitor.json: one JSON line for each probed step."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from ..files import Json, replacing
from .json_lines import read_steps

FILE_NAME = "monitor.json"
# The keys of a layer that hold a distribution.
QUANTITIES = ("activation", "pre_activation", "gradient", "weight_gradient")


def read_monitor(run_folder: str | Path) -> list[Json]:
    """Reads a run's monitor.json.

    Args:
        run_folder: The ``--out`` of a train command.

    Returns:
        A dict for each probed step, in order. Empty if monitoring was off.
    """
    return list(probes_of(run_folder))


def probes_of(run_folder: str | Path) -> Iterator[Json]:
    """Like ``read_monitor``, but yields one line at a time, for a long run."""
    return read_steps(Path(run_folder).expanduser() / FILE_NAME)


def figures_of(layer: Json) -> dict[str, float]:
    """Returns the numbers that are plotted of one layer, by names such as "gradient_std"."""
    figures = {key: layer[key] for key in ("dead", "saturated", "jacobian") if key in layer}
    for quantity in layer.keys() & QUANTITIES:
        figures[f"{quantity}_std"] = layer[quantity]["std"]
    if "activation" in layer:
        figures["activation_mean"] = layer["activation"]["mean"]
        figures["activation_p98"] = layer["activation"]["percentiles"]["98"]
    return {key: float(value) for key, value in figures.items()}


def append_probe(run_folder: Path, line: Json) -> None:
    """Adds the result of ``probe``, with its "iteration", to a run's monitor.json."""
    with (run_folder / FILE_NAME).open("ab") as file:
        file.write(_encoded(line))
        file.flush()
        os.fsync(file.fileno())  # No later checkpoint may reach the disk before it.


def drop_probes_from(run_folder: Path, start: int) -> None:
    """Removes the lines from step ``start`` on, and any half line that a kill has left."""
    if (run_folder / FILE_NAME).exists():
        with replacing(run_folder / FILE_NAME) as kept:
            kept.writelines(
                _encoded(line) for line in probes_of(run_folder) if line["iteration"] < start
            )


def _encoded(line: Json) -> bytes:
    return json.dumps(line, allow_nan=False, separators=(",", ":")).encode() + b"\n"
