"""Reads and writes a video of any length one frame at a time, each on a thread of its own."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.frame import VideoFrame

from ...errors import UnreadableFile
from ...files import replacing
from .container import open_video
from .frames import decode_frames
from .picture import PictureMaker
from .timeline import scan

_WAITING_FRAMES = 4
_TICK = Fraction(1, 90_000)


class Frame(NamedTuple):
    seconds: float
    pixels: np.ndarray  # uint8 RGB (H, W, 3)


class FrameReader:
    """Iterating decodes a few frames ahead. Raises UnreadableFile."""

    def __init__(self, path: str, short_side: int | None = None) -> None:
        self.path, self.short_side = path, short_side
        with open_video(path) as video:
            self.seconds = scan(video).seconds
        self.interval = float(np.median(np.diff(self.seconds))) if len(self) > 1 else 0.04

    def __len__(self) -> int:
        return len(self.seconds)

    def __iter__(self) -> Iterator[Frame]:
        frames = self._decode()
        with ThreadPoolExecutor(1) as decoder:
            waiting = deque(decoder.submit(next, frames, None) for _ in range(_WAITING_FRAMES))
            try:
                while (frame := waiting.popleft().result()) is not None:
                    waiting.append(decoder.submit(next, frames, None))
                    yield frame
            finally:
                decoder.submit(frames.close)

    def _decode(self) -> Any:
        make_picture, last = None, len(self) - 1
        with open_video(self.path) as video:
            for index, frame in enumerate(decode_frames(video)):
                make_picture = make_picture or PictureMaker(video, frame, self.short_side)
                # Some healthy files hold more frames than packets.
                seconds = self.seconds[min(index, last)] + max(index - last, 0) * self.interval
                yield Frame(float(seconds), np.ascontiguousarray(make_picture(frame).transpose(1, 2, 0)))
        if make_picture is None:
            raise UnreadableFile(self.path, "no frame can be decoded")


@contextmanager
def writing_video(path: Path, interval: float) -> Iterator[Callable[[Callable[[], Frame]], None]]:
    """H.264 in an MP4 that browsers play. The caller hands over a function that draws each frame."""
    with (
        replacing(path) as file,
        av.open(
            f"file:{Path(file.name).absolute()}", "w", format="mp4", options={"movflags": "+faststart"}
        ) as container,
        ThreadPoolExecutor(1) as encoder,
    ):
        rate = Fraction(1 / interval).limit_denominator(1001)
        stream = container.add_stream("libx264", rate, options={"crf": "20", "preset": "veryfast"})
        stream.codec_context.time_base, stream.codec_context.pix_fmt = _TICK, "yuv420p"
        waiting: deque[Future[None]] = deque()

        def encode(draw: Callable[[], Frame]) -> None:
            seconds, pixels = draw()
            # Halved chroma needs even sides.
            pixels = np.pad(pixels, ((0, pixels.shape[0] % 2), (0, pixels.shape[1] % 2), (0, 0)), "edge")
            if not stream.codec_context.is_open:
                stream.codec_context.height, stream.codec_context.width = pixels.shape[:2]
            frame = VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = round(seconds / _TICK), _TICK
            container.mux(stream.encode(frame))

        def add(draw: Callable[[], Frame]) -> None:
            waiting.append(encoder.submit(encode, draw))
            if len(waiting) > _WAITING_FRAMES:
                waiting.popleft().result()

        yield add
        for future in waiting:
            future.result()
        container.mux(stream.encode(None))
