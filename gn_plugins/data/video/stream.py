"""Reads and writes a video of any length one frame at a time, each on a thread of its own."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.video.frame import VideoFrame
from av.video.reformatter import ColorRange, Colorspace

from ...files import replacing
from .container import VideoFile, open_video, scan
from .frames import FrameConverter, decode_frames

_WAITING_FRAMES = 4
_X264_OPTIONS = {"crf": "20", "preset": "veryfast"}
_TICK = Fraction(1, 90_000)
# FFmpeg's codes for a matrix, primaries and a transfer curve alike.
_BT709 = 1
_UNSPECIFIED = 2
_LARGEST_SD = (1024, 576)


class Frame(NamedTuple):
    """A picture of a video, and when it is shown."""

    seconds: float
    pixels: np.ndarray  # uint8 RGB (H, W, 3)


class FrameReader:
    """Yields each ``Frame`` of a video, and decodes a few ahead. Raises ``UnreadableFile``.

    Args:
        path: A video file.
        short_side: What to scale the frames' short side to. By default they keep their size.

    Attributes:
        seconds: When each frame is shown, as (T,).
        interval: The usual time between two frames, in seconds.
    """

    def __init__(self, path: str, short_side: int | None = None) -> None:
        self.path = path
        self.short_side = short_side
        with open_video(path) as video:
            self.colour_tags = _colour_tags(video)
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

    def _decode(self) -> Generator[Frame, None, None]:
        convert = None
        last = len(self) - 1
        with open_video(self.path) as video:
            for index, frame in enumerate(decode_frames(video)):
                convert = convert or FrameConverter(video, frame, self.short_side)
                # Some healthy files hold more frames than packets.
                seconds = self.seconds[min(index, last)] + max(index - last, 0) * self.interval
                pixels = np.ascontiguousarray(convert(frame).transpose(1, 2, 0))
                yield Frame(float(seconds), pixels)


def _colour_tags(video: VideoFile) -> dict[str, int]:
    """Returns the encoder's tags with which a copy of the frames plays in the same colours."""
    codec = video.stream.codec_context
    is_hd = video.size[0] > _LARGEST_SD[0] or video.size[1] > _LARGEST_SD[1]
    if codec.colorspace == _UNSPECIFIED and is_hd and str(codec.pix_fmt).startswith("yuv"):
        return {}  # Players disagree on such a video, so the copy leaves them the same choice.
    tags = {"colorspace": _BT709, "color_range": int(ColorRange.MPEG)}
    for name in ("color_primaries", "color_trc"):  # Decoding to RGB converts neither.
        own = getattr(codec, name)
        tags[name] = _BT709 if own == _UNSPECIFIED else own
    return tags


@contextmanager
def writing_video(
    path: Path,
    source: FrameReader,
) -> Iterator[Callable[[Callable[[], Frame]], None]]:
    """Writes H.264 in an MP4 that browsers play.

    Args:
        path: The new file, which appears only once it is whole.
        source: The video whose rate and colours it gets.

    Yields:
        A function that adds a frame. It takes a function that draws the ``Frame``, which is then
        called on the encoder's thread.
    """
    with (
        replacing(path) as file,
        av.open(
            f"file:{Path(file.name).absolute()}",
            "w",
            format="mp4",
            options={"movflags": "+faststart"},
        ) as container,
        ThreadPoolExecutor(1) as encoder,
    ):
        rate = Fraction(1 / source.interval).limit_denominator(1001)
        stream = container.add_stream(
            "libx264", rate, _X264_OPTIONS, time_base=_TICK, **source.colour_tags
        )
        matrix = Colorspace.ITU709 if source.colour_tags else Colorspace.ITU601
        waiting: deque[Future[None]] = deque()

        def encode(draw: Callable[[], Frame]) -> None:
            seconds, pixels = draw()
            height, width = pixels.shape[:2]
            # Halved chroma needs even sides.
            pixels = np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
            if not stream.codec_context.is_open:
                stream.height, stream.width = pixels.shape[:2]
            frame = VideoFrame.from_ndarray(pixels, format="rgb24")
            frame = frame.reformat(format="yuv420p", dst_colorspace=matrix)
            frame.pts = round(seconds / _TICK)
            frame.time_base = _TICK
            container.mux(stream.encode(frame))

        def add(draw: Callable[[], Frame]) -> None:
            waiting.append(encoder.submit(encode, draw))
            if len(waiting) > _WAITING_FRAMES:
                waiting.popleft().result()

        yield add
        for future in waiting:
            future.result()
        container.mux(stream.encode(None))
