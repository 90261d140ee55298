"""The GN layers of real models, and a whole ResNet-50. Needs torch alone."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

GROUPS = 32
# (x, gamma, beta, residual, relu) to the output
Norm = Callable[[Tensor, Tensor, Tensor, Tensor | None, bool], Tensor]
# The shape, whether a residual is added, and whether a ReLU follows
Layer = tuple[tuple[int, ...], bool, bool]

_BLOCKS = (3, 4, 6, 3)


def _resnet_layers(batch: int, maps: list[tuple[int, ...]]) -> Iterator[Layer]:
    """``maps`` are the sizes of the stem's output and of res2 to res5."""
    yield (batch, 64, *maps[0]), False, True
    for stage, (before, size) in enumerate(pairwise([maps[1], *maps[1:]])):
        width = 64 * 2**stage
        yield (batch, 4 * width, *size), False, False
        for block in range(_BLOCKS[stage]):
            yield (batch, width, *(size if block else (*size[:-2], *before[-2:]))), False, True
            yield (batch, width, *size), False, True
            yield (batch, 4 * width, *size), True, True


_IMAGE_MAPS: list[tuple[int, ...]] = [(400, 672), (200, 336), (100, 168), (50, 84), (25, 42)]
_CLIP_MAPS: list[tuple[int, ...]] = [
    (16, 112, 112),
    (8, 55, 55),
    (4, 28, 28),
    (4, 14, 14),
    (4, 7, 7),
]
LAYERS: dict[str, list[Layer]] = {
    "R50-FPN, 2 images": [
        *_resnet_layers(2, _IMAGE_MAPS),
        *(((2, 256, *size), False, False) for size in _IMAGE_MAPS[1:] * 2),
    ],
    "RoI heads, 2 images": [((1024, 256, 7, 7), False, True), ((256, 256, 14, 14), False, True)]
    * 4,
    "I3D, 4 clips": list(_resnet_layers(4, _CLIP_MAPS)),
}
LARGE_MAPS = ((2, 256, 200, 336), (4, 64, 16, 112, 112))


class _ConvNorm(nn.Conv2d):
    def __init__(self, norm: Norm, channels: int, out: int, kernel: int, stride: int = 1) -> None:
        super().__init__(channels, out, kernel, stride, kernel // 2, bias=False)
        self.norm, self.gamma, self.beta = (
            norm,
            nn.Parameter(torch.ones(out)),
            nn.Parameter(torch.zeros(out)),
        )

    def forward(self, input: Tensor, residual: Tensor | None = None, relu: bool = True) -> Tensor:
        return self.norm(super().forward(input), self.gamma, self.beta, residual, relu)


class _Block(nn.Module):
    def __init__(self, norm: Norm, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.first = nn.Sequential(
            _ConvNorm(norm, channels, width, 1), _ConvNorm(norm, width, width, 3, stride)
        )
        self.last = _ConvNorm(norm, width, 4 * width, 1)
        self.shortcut = (
            _ConvNorm(norm, channels, 4 * width, 1, stride) if channels != 4 * width else None
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.last(
            self.first(x), x if self.shortcut is None else self.shortcut(x, relu=False)
        )


def resnet50(norm: Norm) -> nn.Module:
    modules, channels = [_ConvNorm(norm, 3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)], 64
    for stage, count in enumerate(_BLOCKS):
        for block in range(count):
            modules.append(_Block(norm, channels, 64 * 2**stage, 2 if stage and not block else 1))
            channels = 256 * 2**stage
    return nn.Sequential(*modules)


def unfused(normalize: Callable[[Tensor, int, Tensor, Tensor], Tensor]) -> Norm:
    def norm(x: Tensor, gamma: Tensor, beta: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
        y = normalize(x, GROUPS, gamma, beta)
        if (
            y._base is not None
        ):  # Autograd does not let a custom function's view be changed in place.
            y = y if residual is None else y + residual
            return F.relu(y, inplace=residual is not None) if relu else y
        y = y if residual is None else y.add_(residual)
        return y.relu_() if relu else y

    return norm
