"""Which frames of a video make up each clip."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

# Matroska rounds times to milliseconds, and a frame due on a tick must not miss it.
_TIME_TOLERANCE = 1.1e-3


@dataclass(frozen=True)
class Windows:
    """Windows of `num_frames * stride` frames, counted at `fps` if that is given."""

    num_frames: int
    stride: int
    fps: float | None
    starts: Callable[[int], list[int]]  # from the last valid start to the chosen ones

    def __post_init__(self) -> None:
        if self.num_frames < 1 or self.stride < 1:
            raise ValueError(
                f"num_frames and stride must be positive, not {self.num_frames}, {self.stride}"
            )
        if self.fps is not None and not 0 < self.fps < math.inf:
            raise ValueError(f"fps must be positive, not {self.fps}")

    def frame_indices(self, seconds: np.ndarray) -> np.ndarray:
        """(clips, T) indices into frames shown at these times. A short video loops."""
        length = len(seconds) if self.fps is None else max(round(_duration(seconds) * self.fps), 1)
        starts = np.array(self.starts(max(length - self.num_frames * self.stride, 0)))
        ticks = (starts[:, None] + self.stride * np.arange(self.num_frames)) % length
        if self.fps is None:
            return ticks
        return np.searchsorted(seconds, ticks / self.fps + _TIME_TOLERANCE, side="right") - 1


def even_starts(num_clips: int, last: int) -> list[int]:
    if num_clips == 1:
        return [last // 2]
    return [round(clip * last / (num_clips - 1)) for clip in range(num_clips)]


def start_at(position: float, last: int) -> list[int]:
    return [min(int(position * (last + 1)), last)]


def _duration(seconds: np.ndarray) -> float:
    """The last frame is taken to last as long as a typical one."""
    return float(seconds[-1] + np.median(np.diff(seconds))) if len(seconds) > 1 else 0.0
