"""Seeds for code that takes no generator."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """Within this, torch's draws follow from ``seed``. Afterwards they go on from where they were."""
    generators = [] if seed is None else [torch.default_generator]
    if generators and device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        generators.append(torch.cuda.default_generators[index])
    states = [generator.get_state() for generator in generators]
    try:
        for generator in generators:
            generator.manual_seed(seed or 0)
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
