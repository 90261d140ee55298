"""What a task proposes for a dataset when the user gives no config."""

from dataclasses import dataclass, field

from ..config import Values


@dataclass(frozen=True)
class Hardware:
    cores: int
    # In GiB, of one GPU. Without one it is 0.
    gpu_memory: float = 0
    processes: int = 1

    def fitting(self, batch: int, gibibytes_each: float) -> int:
        """The micro-batch: the largest power of two that fits a GPU beside the weights and the optimizer."""
        most = min(max(batch // self.processes, 1), max((self.gpu_memory - 2) // gibibytes_each, 1))
        return 2 ** (int(most).bit_length() - 1)


@dataclass
class Recipe:
    config: str
    changes: Values = field(default_factory=dict)
    # One sentence for each choice.
    reasons: list[str] = field(default_factory=list)
    # How many samples to train on, if not as many as the config does.
    samples: int = 0
    # Changes for when the config's pre-trained weights are not to be had.
    from_scratch: Values = field(default_factory=dict)
    # Whether DATASETS.HOLD_OUT can stand in for validation data.
    holds_out: bool = False
    # The name of a whole published model to start from, where it can be had.
    published: str = ""


def clamp(value: float, low: float, high: float) -> int:
    return round(min(max(value, low), high))


def multiple_of_32(side: float) -> int:
    return 32 * max(round(side / 32), 1)
