"""Probes as TensorBoard's scalars and histograms."""

from pathlib import Path

from ..files import Json
from .probe import QUANTITIES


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
        step = line["iteration"]
        for name, layer in line["layers"].items():
            for key in layer.keys() & {"saturated", "dead", "jacobian"}:
                self.writer.add_scalar(f"{key}/{name}", layer[key], step)
            for quantity in layer.keys() & QUANTITIES:
                self._write_distribution(quantity, name, layer[quantity], step)
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()

    def _write_distribution(self, quantity: str, name: str, summary: Json, step: int) -> None:
        mean = summary["mean"]
        std = summary["std"]
        self.writer.add_scalar(f"{quantity}_std/{name}", std, step)
        if quantity == "activation":
            self.writer.add_scalar(f"activation_mean/{name}", mean, step)
            self.writer.add_scalar(f"activation_p98/{name}", summary["percentiles"]["98"], step)
        edges = summary["histogram"]["edges"]
        counts = summary["histogram"]["counts"]
        count = sum(counts)
        self.writer.add_histogram_raw(
            f"{quantity}/{name}",
            min=edges[0],
            max=edges[-1],
            num=count,
            sum=mean * count,
            sum_squares=(mean**2 + std**2) * count,
            bucket_limits=edges[1:],
            bucket_counts=counts,
            global_step=step,
        )
