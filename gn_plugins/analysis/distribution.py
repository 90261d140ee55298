"""The statistics of a stream of tensors, in bounded memory."""

import math

import numpy as np
import torch
from torch import Tensor

from ..files import Json

PERCENTILES = (1, 2, 20, 50, 80, 98, 99)
_BINS = 50
_MOST_KEPT = 2**15


class Distribution:
    """The mean and deviation of all finite values, and the histogram of a uniform sample."""

    def __init__(self) -> None:
        self.count = self.not_finite = 0
        self._mean = self._squares = 0.0
        self._kept = np.empty(0)
        self._rate = 1.0
        self._random = np.random.default_rng(0)

    def add(self, values: Tensor) -> None:
        values = values.detach()
        if not values.sum().isfinite():
            finite = values[values.isfinite()].double()
            self.not_finite += values.numel() - len(finite)
            values = finite
        count = values.numel()
        if not count:
            return
        std, mean = map(float, torch.std_mean(values, correction=0))
        total = self.count + count
        shift = mean - self._mean
        self._squares += std**2 * count + shift**2 * self.count * count / total
        self._mean += shift * count / total
        self.count = total
        self._sample(values)

    def summary(self) -> Json | None:
        """Returns the entry for monitor.json, or None if there was no finite value."""
        if not len(self._kept):
            return None
        low = self._kept.min()
        high = self._kept.max()
        # The edges must stay apart once they are rounded. numpy gives zeros a width by itself.
        margin = max(1e-3 * max(abs(low), abs(high)) - (high - low), 0)
        counts, edges = np.histogram(self._kept, _BINS, (low - margin, high + margin))
        percentiles = np.percentile(self._kept, PERCENTILES)
        return {
            "mean": rounded(self._mean),
            "std": rounded(math.sqrt(self._squares / self.count)),
            "percentiles": {
                str(p): rounded(v) for p, v in zip(PERCENTILES, percentiles, strict=True)
            },
            "histogram": {"edges": [rounded(edge) for edge in edges], "counts": counts.tolist()},
        }

    def _sample(self, values: Tensor) -> None:
        """Every value so far has the same chance, however the stream was cut into tensors."""
        while self.count * self._rate > _MOST_KEPT:
            self._rate /= 2
            self._kept = self._kept[self._random.random(len(self._kept)) < 0.5]
        if self._rate < 1:
            # At random, because a stride would keep meeting the same channels or columns.
            places = self._random.integers(values.numel(), size=round(values.numel() * self._rate))
            values = values.take(torch.from_numpy(places).to(values.device))
        self._kept = np.concatenate([self._kept, values.flatten().cpu().double().numpy()])


def rounded(value: float) -> float:
    """Six digits, which keeps the file short."""
    return float(f"{value:.6g}")
