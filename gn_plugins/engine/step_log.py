"""Holds each step's losses on the device until a logging step reads them all at once."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..data.records import Sample
from ..errors import Diverged, capped
from .distributed import Comm

# However slow the steps are, they are logged about this often.
_MOST_SECONDS = 10


class NonFiniteLoss(Diverged):
    @classmethod
    def of(cls, step: int, losses: list[str], samples: list[str]) -> "NonFiniteLoss":
        return cls(
            f"The loss is not finite at step {step}",
            f" ({', '.join(losses)}), on {capped(samples, 16)}. Check these samples.",
        )


@dataclass
class _Entry:
    step: int
    losses: dict[str, Tensor]
    samples: list[list[str]]
    others: dict[str, float]


class StepLog:
    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._last_read = -math.inf  # The first step is read at once.

    def add(
        self,
        step: int,
        losses: dict[str, Tensor],
        micro_batches: list[list[Sample]],
        **others: float,
    ) -> None:
        """Each loss has a value for each micro-batch: its share of the global batch's."""
        names = [[sample["name"] for sample in samples] for samples in micro_batches]
        self._entries.append(_Entry(step, losses, names, others))

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def overdue(self) -> bool:
        return time.monotonic() - self._last_read > _MOST_SECONDS

    def read(self, comm: Comm) -> Iterator[tuple[int, dict[str, float]]]:
        """The steps since the last call, summed over processes. Raises at the first that is not finite."""
        entries, self._entries, self._last_read = self._entries, [], time.monotonic()
        if not entries:
            return
        numbers = iter(
            torch.cat([loss for entry in entries for loss in entry.losses.values()]).tolist()
        )
        own = []
        for entry in entries:
            losses = {name: [next(numbers) for _ in entry.samples] for name in entry.losses}
            own.append((losses, entry.samples))
        for entry, *reports in zip(entries, *comm.all_gather(own), strict=True):
            for losses, samples in reports:
                for index, names in enumerate(samples):
                    if broken := [
                        name for name, values in losses.items() if not math.isfinite(values[index])
                    ]:
                        raise NonFiniteLoss.of(entry.step, broken, names)
            totals = {
                name: sum(sum(losses[name]) for losses, _ in reports) for name in entry.losses
            }
            yield entry.step, totals | {"total_loss": sum(totals.values())} | entry.others
