"""Probes as TensorBoard's scalars and histograms."""

from pathlib import Path
from typing import Any

from .probe import QUANTITIES


class MonitorBoard:
    """Needs a folder of its own: TensorBoard follows only one event file in each."""

    def __init__(self, folder: Path, start: int) -> None:
        from torch.utils.tensorboard import SummaryWriter  # Slow to import.

        self.writer = SummaryWriter(str(folder), purge_step=start)

    def write(self, line: dict[str, Any]) -> None:
        step = line["iteration"]
        for name, layer in line["layers"].items():
            for key in layer.keys() & {"saturated", "dead", "jacobian"}:
                self.writer.add_scalar(f"{key}/{name}", layer[key], step)
            for quantity in layer.keys() & QUANTITIES:
                self._write_distribution(quantity, name, layer[quantity], step)
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()

    def _write_distribution(
        self, quantity: str, name: str, summary: dict[str, Any], step: int
    ) -> None:
        mean, std = summary["mean"], summary["std"]
        self.writer.add_scalar(f"{quantity}_std/{name}", std, step)
        if quantity == "activation":
            self.writer.add_scalar(f"activation_mean/{name}", mean, step)
            self.writer.add_scalar(f"activation_p98/{name}", summary["percentiles"]["98"], step)
        edges, counts = summary["histogram"]["edges"], summary["histogram"]["counts"]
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
