"""Turn decoded frames into the RGB pictures that a player shows."""

from typing import SupportsBytes, cast

import numpy as np
from av.video.frame import VideoFrame
from av.video.reformatter import ColorTrc, VideoReformatter

from .container import VideoFile, check_frame_size


class PictureMaker:
    """Makes upright pictures with square pixels, all of one size even if the stream's size changes."""

    def __init__(self, video: VideoFile, frame: VideoFrame, short_side: int | None = None) -> None:
        width, height = video.size if all(video.size) else (frame.width, frame.height)
        shown_width = width * float(video.stream.sample_aspect_ratio or 1)
        scale = short_side / min(shown_width, height) if short_side else 1
        self._width, self._height = (
            max(round(shown_width * scale), 1),
            max(round(height * scale), 1),
        )
        check_frame_size(video.path, self._width, self._height)
        self._transpose, self._row_step, self._column_step = _orientation(frame)
        self._reformatter = VideoReformatter()

    @property
    def size(self) -> tuple[int, int]:
        """Height and width of the pictures."""
        return (self._width, self._height) if self._transpose else (self._height, self._width)

    def __call__(self, frame: VideoFrame) -> np.ndarray:
        """A uint8 (3, H, W) view."""
        # swscale refuses some transfer curves, though it is not asked to change the curve.
        frame.color_trc = ColorTrc.UNSPECIFIED
        picture = self._rgb(frame)
        if self._transpose:
            picture = picture.swapaxes(1, 2)
        return picture[:, :: self._row_step, :: self._column_step]

    def _rgb(self, frame: VideoFrame) -> np.ndarray:
        width, height = self._width, self._height
        # Planar output halves the cost of scaling, but without scaling it spoils the last columns.
        if (frame.width, frame.height) == (width, height):
            return (
                self._reformatter.reformat(frame, format="rgb24", threads=1)
                .to_ndarray()
                .transpose(2, 0, 1)
            )
        # swscale widens its bilinear filter when it shrinks, so this is antialiased.
        scaled = self._reformatter.reformat(
            frame, width, height, "gbrp", interpolation="BILINEAR", threads=1
        )
        green, blue, red = (
            np.frombuffer(plane, np.uint8).reshape(height, plane.line_size)[:, :width]
            for plane in scaled.planes
        )
        return np.stack([red, green, blue])


def _orientation(frame: VideoFrame) -> tuple[bool, int, int]:
    """Whether to swap the axes, then the direction of rows and columns: the nearest quarter turn."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, 1, 1
    # The pixel at (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(bytes(cast(SupportsBytes, matrix)), dtype=np.int32)[:5].tolist()
    transpose = abs(b) > abs(a)
    down, right = (b, c) if transpose else (d, a)
    return transpose, -1 if down < 0 else 1, -1 if right < 0 else 1
