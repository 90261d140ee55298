"""A small network to probe, and samples for it."""

import torch
from torch import nn
from torch.nn import functional as F


class Perceptron(nn.Module):
    def __init__(self, non_linearity, width=24, depth=3, bound=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            *(nn.Sequential(nn.Linear(width, width), non_linearity()) for _ in range(depth))
        )
        self.linear = nn.Linear(width, 3)
        for linear, _ in self.layers:
            nn.init.uniform_(linear.weight, -bound / width**0.5, bound / width**0.5)
            nn.init.zeros_(linear.bias)

    def forward(self, samples):
        scores = self.linear(self.layers(torch.stack([sample["image"] for sample in samples])))
        return {
            "loss": F.cross_entropy(scores, torch.tensor([sample["label"] for sample in samples]))
        }


def labelled(count, *shape, scale=1.0):
    images = torch.randn(count, *shape, generator=torch.Generator().manual_seed(1)) * scale
    return [
        {"image": image, "label": index % 3, "seed": index} for index, image in enumerate(images)
    ]
