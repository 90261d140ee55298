"""What a task proposes for a dataset when the user gives no config."""

from dataclasses import dataclass, field

from ..config import Values


@dataclass(frozen=True)
class Hardware:
    """What a recipe may use.

    Attributes:
        cores: The number of CPU cores.
        gpu_memory: The GiB of one GPU, or 0 without one.
        processes: The number of training processes.
        cpu_has_bf16: Whether mixed precision is faster than fp32 on the CPU.
    """

    cores: int
    gpu_memory: float = 0
    processes: int = 1
    cpu_has_bf16: bool = False

    def fitting(self, batch: int, gibibytes_each: float) -> int:
        """Returns the largest micro-batch that fits a GPU and is a power of two.

        Args:
            batch: The global batch size.
            gibibytes_each: The memory that one sample needs.
        """
        room = (self.gpu_memory - 2) // gibibytes_each  # The weights and the optimizer take 2 GiB.
        most = max(min(batch // self.processes, room), 1)
        return 2 ** (int(most).bit_length() - 1)


@dataclass
class Recipe:
    """A shipped config, and the changes that suit it to a dataset."""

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
    # Whether BN weights are frozen, and not converted to GN.
    freezes_bn: bool = False
    # The name of a whole published model to start from, where it can be had.
    published: str = ""
    # Changes for a whole published model, which has more to lose than new heads do.
    from_published: Values = field(default_factory=dict)


def clamp(value: float, low: float, high: float) -> int:
    return round(min(max(value, low), high))


def multiple_of_32(side: float) -> int:
    return 32 * max(round(side / 32), 1)
