"""detectron2's subsample_labels for all the images of a batch at once."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# One for each image. None is torch's global generator.
Generators = Sequence[torch.Generator | None]


@dataclass
class Sample:
    """The chosen candidates: every image's positives, and then every image's negatives."""

    image: Tensor
    index: Tensor
    # For each image, how many were chosen.
    positives: list[int]
    negatives: list[int]


def sample(
    positive: Tensor, negative: Tensor, count: int, fraction: float, generators: Generators
) -> Sample:
    """At most ``count`` candidates for each row of the two masks (N, A). Waits for the device once."""
    flags = torch.stack([positive, negative])
    totals = flags.sum(dim=2).tolist()
    positives = [min(total, int(count * fraction)) for total in totals[0]]
    negatives = [
        min(total, count - taken) for total, taken in zip(totals[1], positives, strict=True)
    ]
    # A choice is the rank of a flag among all that are set.
    ranks: tuple[list[Tensor], ...] = ([], [])
    before = [0, sum(totals[0])]
    for image, generator in enumerate(generators):
        for kind, taken in enumerate((positives[image], negatives[image])):
            order = torch.randperm(totals[kind][image], generator=generator, device=flags.device)
            ranks[kind].append(order[:taken] + before[kind])
            before[kind] += totals[kind][image]
    places = torch.searchsorted(
        flags.flatten().cumsum(0), torch.cat(ranks[0] + ranks[1]), right=True
    )
    images, candidates = positive.shape
    return Sample(places // candidates % images, places % candidates, positives, negatives)
