"""Brings 16-bit and floating-point images down to the 256 levels that a model takes."""

from collections.abc import Sequence

import numpy as np

# Stands for the whole of an image's type: this for integers, and 0 to 1 for floats.
FULL_RANGE = (0.0, 65535.0)
# A sensor's few dead or hot pixels would otherwise set the range.
_OUTLIERS = 1e-4


def range_of(values: np.ndarray) -> tuple[float, float]:
    """Returns the lowest and the highest finite value of an array, apart from rare outliers."""
    finite = values[np.isfinite(values)]
    if not finite.size:
        return 0.0, 0.0
    low = float(np.quantile(finite, _OUTLIERS, method="higher"))
    high = float(np.quantile(finite, 1 - _OUTLIERS, method="lower"))
    if low < high:
        return low, high
    return float(finite.min()), float(finite.max())


def fitting_range(low: float, high: float, floating: bool) -> tuple[float, float]:
    """Returns ``FULL_RANGE`` for values that use half of their type's range, or else their own.

    Args:
        low: The lowest value.
        high: The highest value.
        floating: Whether they are floats, whose full range is 0 to 1.
    """
    top = 1 if floating else FULL_RANGE[1]
    if low >= high or (low >= 0 and high <= top <= 2 * (high - low)):
        return FULL_RANGE
    return low, high


def to_bytes(values: np.ndarray, value_range: Sequence[float]) -> np.ndarray:
    """Maps ``value_range``, or else the image's fitting range, to uint8. The rest is clipped."""
    floating = values.dtype.kind == "f"
    low, high = value_range or fitting_range(*range_of(values), floating)
    if floating and (low, high) == FULL_RANGE:
        high = 1
    scaled = np.subtract(values, low, dtype=np.float32)
    scaled *= 255 / (high - low)
    np.nan_to_num(scaled, copy=False)
    return scaled.clip(0, 255, out=scaled).round(out=scaled).astype(np.uint8)
