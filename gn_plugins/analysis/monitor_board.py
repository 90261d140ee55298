"""Probes as TensorBoard's scalars and histograms."""

from pathlib import Path

from ..files import Json
from .monitor_file import QUANTITIES, figures_of


class MonitorBoard:
    """Writes the lines of monitor.json to TensorBoard.

    Args:
        folder: One of its own, since TensorBoard follows only one event file in each.
        start: The step from which earlier events are dropped.
    """

    def __init__(self, folder: Path, start: int) -> None:
        from torch.utils.tensorboard import SummaryWriter  # Slow to import.

        self.writer = SummaryWriter(str(folder), purge_step=start)

    def write(self, line: Json) -> None:
        """Adds one line of monitor.json."""
        step = line["iteration"]
        for name, layer in line["layers"].items():
            for key, value in figures_of(layer).items():
                self.writer.add_scalar(f"{key}/{name}", value, step)
            for quantity in layer.keys() & QUANTITIES:
                self._add_histogram(f"{quantity}/{name}", layer[quantity], step)
        self.writer.flush()

    def _add_histogram(self, tag: str, summary: Json, step: int) -> None:
        edges = summary["histogram"]["edges"]
        counts = summary["histogram"]["counts"]
        count = sum(counts)
        self.writer.add_histogram_raw(
            tag,
            min=edges[0],
            max=edges[-1],
            num=count,
            sum=summary["mean"] * count,
            sum_squares=(summary["mean"] ** 2 + summary["std"] ** 2) * count,
            bucket_limits=edges[1:],
            bucket_counts=counts,
            global_step=step,
        )

    def close(self) -> None:
        self.writer.close()
