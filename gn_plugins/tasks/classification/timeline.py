"""What happens when in a long video: a sliding window's classes, joined into segments."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import TypedDict

import numpy as np
import torch
from detectron2.config import CfgNode
from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure
from torch import Tensor

from ...data.video.stream import FrameReader
from ...files import replacing, write_json
from ...progress import progress
from ..fonts import lettering

_HOPS_A_WINDOW = 4
_MOST_ROWS = 30

Segment = TypedDict("Segment", {"start": float, "end": float, "class": str, "score": float})


def write_timeline(
    cfg: CfgNode, classify: Callable[[Tensor], Tensor], path: str, outputs: Sequence[Path]
) -> str:
    """``classify`` gives the probabilities of one RGB clip (3, T, H, W)."""
    video, reader = cfg.INPUT.VIDEO, FrameReader(path, cfg.INPUT.MIN_SIZE_TEST)
    hop = max(video.NUM_FRAMES * video.STRIDE // _HOPS_A_WINDOW, 1)
    window: deque[np.ndarray] = deque(maxlen=hop * _HOPS_A_WINDOW)
    times, rows = [], []
    for count, (seconds, pixels) in enumerate(_at_rate(reader, video.FPS), 1):
        window.append(pixels)
        times += [seconds] * ((count - 1) % hop == 0)
        if count % hop == 0 and count >= hop * _HOPS_A_WINDOW:
            rows.append(classify(_clip(window, video.NUM_FRAMES, video.STRIDE)).numpy())
    if not rows or count % hop:  # The last frames, or a video that is shorter than a window.
        rows.append(classify(_clip(window, video.NUM_FRAMES, video.STRIDE)).numpy())
    # Each stretch of one hop gets the mean of the windows that cover it.
    means = [
        np.mean(rows[min(max(place - _HOPS_A_WINDOW + 1, 0), len(rows) - 1) : place + 1], axis=0)
        for place in range(len(times))
    ]
    segments = _segments([*times, seconds + reader.interval], means, cfg.MODEL.CLASS_NAMES)
    write_json(outputs[0], {"file_name": path, "segments": segments}, indent=1)
    _draw(segments, cfg.MODEL.CLASS_NAMES, outputs[1])
    return f"{len(segments)} segments"


def _at_rate(reader: FrameReader, fps: float) -> Iterator[tuple[float, np.ndarray]]:
    """Every frame, or with ``fps`` the one that is shown at each tick."""
    ticks = 0
    for frame in progress(reader, Path(reader.path).name, unit="frame"):
        if not fps:
            yield frame
        while fps and ticks / fps < frame.seconds + 0.999 * reader.interval:
            yield ticks / fps, frame.pixels
            ticks += 1


def _clip(window: Sequence[np.ndarray], frames: int, stride: int) -> Tensor:
    return torch.from_numpy(
        np.stack([window[stride * i % len(window)] for i in range(frames)])
    ).permute(3, 0, 1, 2)


def _segments(edges: list[float], rows: list[np.ndarray], classes: Sequence[str]) -> list[Segment]:
    segments: list[Segment] = []
    for label, group in groupby(range(len(rows)), key=lambda place: int(rows[place].argmax())):
        places = list(group)
        start, end = round(edges[places[0]], 6), round(edges[places[-1] + 1], 6)
        score = float(np.mean([rows[place][label] for place in places]))
        segments.append({"start": start, "end": end, "class": classes[label], "score": score})
    return segments


def _draw(segments: list[Segment], classes: Sequence[str], path: Path) -> None:
    """One row for each of the classes that last longest. A paler bar is less sure."""
    lengths: dict[str, float] = {}
    for own in segments:
        lengths[own["class"]] = lengths.get(own["class"], 0) + own["end"] - own["start"]
    shown, names = (
        sorted(lengths, key=lambda name: -lengths[name])[:_MOST_ROWS],
        lettering(tuple(classes)),
    )
    with rc_context({"font.sans-serif": [names.family], "text.parse_math": False}):
        figure = Figure((10, 1 + 0.35 * len(shown)), layout="constrained")
        axes = figure.subplots()
        for row, name in enumerate(shown):
            bars = [own for own in segments if own["class"] == name]
            colours = [colormaps["tab10"](row % 10, 0.25 + 0.75 * own["score"]) for own in bars]
            axes.broken_barh(
                [(own["start"], own["end"] - own["start"]) for own in bars],
                (row - 0.4, 0.8),
                facecolors=colours,
            )
        axes.set_yticks(
            range(len(shown)), [names.shown[list(classes).index(name)] for name in shown]
        )
        axes.set(
            xlabel="Seconds (a paler bar has a lower score)",
            xlim=(0, segments[-1]["end"]),
            ylim=(len(shown) - 0.5, -0.5),
        )
        with replacing(path) as file:
            figure.savefig(file, format="png", dpi=120)
