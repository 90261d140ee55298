"""Which sample stands at each place of a run, and which process takes it.

Everything here is a function of the seed and the place alone. So a run resumes without replaying
data, and sees the same samples on any number of processes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

# These keep the random numbers of the two purposes apart.
_ORDER = 0
_SAMPLE = 1


class Draw(NamedTuple):
    """The index of a record, and the place in the run at which it is drawn."""

    record: int
    place: int
    run_seed: int

    @property
    def seed(self) -> int:
        """Worked out on demand, since it costs about as much as a small net's step on a sample."""
        return int(
            np.random.SeedSequence([self.run_seed, _SAMPLE, self.place]).generate_state(1)[0]
        )


class SampleStream:
    """An endless row of shuffled epochs. Indexing it by a place returns the ``Draw`` there.

    Args:
        repeats: How many times an epoch each record comes, on average.
        seed: The run's seed.
    """

    def __init__(self, repeats: Sequence[float], seed: int) -> None:
        self.seed = seed
        self.epoch_size = round(float(np.sum(repeats)))
        self._bounds = np.cumsum(repeats, dtype=np.float64)
        self._bounds *= self.epoch_size / self._bounds[-1]
        self._epoch = -1
        self._order = np.empty(0, np.int64)

    def __getitem__(self, place: int) -> Draw:
        epoch, offset = divmod(place, self.epoch_size)
        if epoch != self._epoch:
            generator = np.random.default_rng([self.seed, _ORDER, epoch])
            # Evenly spaced points with one random shift keep every epoch the same length.
            points = np.arange(self.epoch_size) + generator.uniform(0.001, 0.999)
            self._order = generator.permutation(np.searchsorted(self._bounds, points))
            self._epoch = epoch
        return Draw(int(self._order[offset]), place, self.seed)


@dataclass(frozen=True)
class Split:
    """How one global batch is cut into micro-batches and dealt to the processes."""

    batch: int
    micro_batch: int
    rank: int = 0
    processes: int = 1

    @property
    def starts(self) -> range:
        """Where each of this process's micro-batches begins within the global batch."""
        return range(self.rank * self.micro_batch, self.batch, self.processes * self.micro_batch)


@dataclass
class MicroBatches:
    """A DataLoader's batch sampler: this process's micro-batches of the given steps."""

    stream: SampleStream
    split: Split
    steps: Sequence[int]
    # Of each record. A step's samples are ordered by it, so that like shapes meet and pad least.
    aspect_ratios: Sequence[float] | None = None

    def __iter__(self) -> Iterator[list[Draw]]:
        split = self.split
        ratios = self.aspect_ratios
        for step in self.steps:
            draws = [self.stream[step * split.batch + offset] for offset in range(split.batch)]
            if ratios is not None:
                draws.sort(key=lambda draw: ratios[draw.record])
            for start in split.starts:
                yield draws[start : start + split.micro_batch]
