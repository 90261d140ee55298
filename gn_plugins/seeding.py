"""Seeds for code that takes no generator."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """Seeds torch within the block. Afterwards its draws go on from where they were.

    Args:
        seed: the seed, or None to leave the generators alone.
        device: such as a tensor's, which has an index. A GPU is seeded as well as the CPU.
    """
    if seed is None:
        yield
        return
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    with ExitStack() as stack:
        for generator in generators:
            stack.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        yield
