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
from av.video.reformatter import ColorRange, Colorspace

from ...errors import UnreadableFile
from ...files import replacing
from .container import VideoFile, open_video
from .frames import decode_frames
from .picture import PictureMaker
from .timeline import scan

_WAITING_FRAMES = 4
_TICK = Fraction(1, 90_000)
# FFmpeg's codes for a matrix, primaries and a transfer curve alike.
_BT709 = 1
_UNSPECIFIED = 2
_LARGEST_SD = (1024, 576)


class Frame(NamedTuple):
    seconds: float
    pixels: np.ndarray  # uint8 RGB (H, W, 3)


class FrameReader:
    """Iterating decodes a few frames ahead. Raises UnreadableFile."""

    def __init__(self, path: str, short_side: int | None = None) -> None:
        self.path, self.short_side = path, short_side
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

    def _decode(self) -> Any:
        make_picture, last = None, len(self) - 1
        with open_video(self.path) as video:
            for index, frame in enumerate(decode_frames(video)):
                make_picture = make_picture or PictureMaker(video, frame, self.short_side)
                # Some healthy files hold more frames than packets.
                seconds = self.seconds[min(index, last)] + max(index - last, 0) * self.interval
                yield Frame(
                    float(seconds), np.ascontiguousarray(make_picture(frame).transpose(1, 2, 0))
                )
        if make_picture is None:
            raise UnreadableFile(self.path, "no frame can be decoded")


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
    """Writes H.264 in an MP4 that browsers play, at the rate and in the colours of ``source``.

    The caller hands over a function that draws each frame.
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
        stream = container.add_stream("libx264", rate, options={"crf": "20", "preset": "veryfast"})
        stream.codec_context.time_base, stream.codec_context.pix_fmt = _TICK, "yuv420p"
        for name, tag in source.colour_tags.items():
            setattr(stream.codec_context, name, tag)
        matrix = Colorspace.ITU709 if source.colour_tags else Colorspace.ITU601
        waiting: deque[Future[None]] = deque()

        def encode(draw: Callable[[], Frame]) -> None:
            seconds, pixels = draw()
            # Halved chroma needs even sides.
            pixels = np.pad(
                pixels, ((0, pixels.shape[0] % 2), (0, pixels.shape[1] % 2), (0, 0)), "edge"
            )
            if not stream.codec_context.is_open:
                stream.codec_context.height, stream.codec_context.width = pixels.shape[:2]
            frame = VideoFrame.from_ndarray(pixels, format="rgb24")
            frame = frame.reformat(format="yuv420p", dst_colorspace=matrix)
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
