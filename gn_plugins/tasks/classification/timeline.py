"""What happens when in a long video: a sliding window's classes, joined into segments."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import TypedDict

import numpy as np
import torch
from detectron2.config import CfgNode
from matplotlib import rc_context
from matplotlib.figure import Figure
from torch import Tensor

from ...data.video.stream import FrameReader
from ...files import replacing, write_json
from ...progress import progress
from ..fonts import lettering

_HOPS_PER_WINDOW = 4

Segment = TypedDict("Segment", {"start": float, "end": float, "class": str, "score": float})


def write_timeline(
    cfg: CfgNode, classify: Callable[[Tensor], Tensor], path: str, outputs: Sequence[Path]
) -> str:
    """Classifies overlapping windows of a video, and writes the segments of each class.

    Args:
        cfg: gives the clips' length, rate and size, and the class names.
        classify: from one RGB clip of shape (3, T, H, W) to probabilities of shape (classes,).
        path: the video.
        outputs: where to write the segments as JSON, and their chart as PNG.

    Returns:
        A line that says how many segments there are.
    """
    video = cfg.INPUT.VIDEO
    reader = FrameReader(path, cfg.INPUT.MIN_SIZE_TEST)
    hop = max(video.NUM_FRAMES * video.STRIDE // _HOPS_PER_WINDOW, 1)
    window: deque[np.ndarray] = deque(maxlen=hop * _HOPS_PER_WINDOW)

    def classify_window() -> np.ndarray:
        frames = [window[video.STRIDE * i % len(window)] for i in range(video.NUM_FRAMES)]
        return classify(torch.from_numpy(np.stack(frames)).permute(3, 0, 1, 2)).numpy()

    times = []
    probabilities = []
    for seconds, pixels in _frames_at_rate(reader, video.FPS):
        times.append(seconds)
        window.append(pixels)
        if len(times) % hop == 0 and len(window) == window.maxlen:
            probabilities.append(classify_window())
    # The last frames, or a video that is shorter than a window.
    if len(times) % hop or not probabilities:
        probabilities.append(classify_window())

    # Each stretch of one hop gets the mean of the windows that cover it.
    starts = times[::hop]
    means = []
    for end in range(1, len(starts) + 1):
        first = np.clip(end - _HOPS_PER_WINDOW, 0, len(probabilities) - 1)
        means.append(np.mean(probabilities[first:end], axis=0))
    segments = _join_hops([*starts, seconds + reader.interval], means, cfg.MODEL.CLASS_NAMES)
    write_json(outputs[0], {"file_name": path, "segments": segments}, indent=1)
    _draw_timeline(segments, cfg.MODEL.CLASS_NAMES, outputs[1])
    return f"{len(segments)} segments"


def _frames_at_rate(reader: FrameReader, fps: float) -> Iterator[tuple[float, np.ndarray]]:
    """Yields every frame with its time, or with ``fps`` the one that is shown at each tick."""
    ticks = 0
    for frame in progress(reader, Path(reader.path).name, unit="frame"):
        if not fps:
            yield frame
            continue
        while ticks / fps < frame.seconds + 0.999 * reader.interval:
            yield ticks / fps, frame.pixels
            ticks += 1


def _join_hops(edges: list[float], means: list[np.ndarray], classes: list[str]) -> list[Segment]:
    segments: list[Segment] = []
    end = 0
    for label, hops in groupby(means, key=np.argmax):
        scores = [hop[label] for hop in hops]
        start = end
        end += len(scores)
        segments.append(
            {
                "start": round(edges[start], 6),
                "end": round(edges[end], 6),
                "class": classes[label],
                "score": float(np.mean(scores)),
            }
        )
    return segments


def _draw_timeline(segments: list[Segment], classes: list[str], path: Path) -> None:
    """Draws one row for each class that occurs."""
    names = lettering(tuple(classes))
    rows = [names.shown[classes.index(own["class"])] for own in segments]
    starts = [own["start"] for own in segments]
    ends = [own["end"] for own in segments]
    opacities = [0.25 + 0.75 * own["score"] for own in segments]
    num_rows = len(set(rows))
    with rc_context({"font.sans-serif": [names.family], "text.parse_math": False}):
        figure = Figure((10, 1 + 0.35 * num_rows), layout="constrained")
        axes = figure.subplots()
        axes.hlines(rows, starts, ends, linewidth=18, alpha=opacities)
        axes.set(xlabel="Seconds (a paler bar has a lower score)", ylim=(num_rows - 0.5, -0.5))
        with replacing(path) as file:
            figure.savefig(file, format="png", dpi=120)
