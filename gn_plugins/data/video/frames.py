"""Decodes a video's frames, from its start or by seeking, into the pictures that a player shows."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import chain, dropwhile
from typing import SupportsBytes, cast

import numpy as np
from av.video.frame import VideoFrame
from av.video.reformatter import ColorTrc, VideoReformatter

from ...errors import UnreadableFile
from .container import Timeline, VideoFile, check_frame_size


class InexactSeek(Exception):
    """After a seek the decoder gave other frames than the timeline promised."""


def decode_frames(video: VideoFile) -> Iterator[VideoFrame]:
    """The frames from the file's present position on, in the decoder's order. At least one."""
    # A recording may start before a keyframe, on frames that nobody can show.
    packets = dropwhile(lambda packet: not packet.is_keyframe, video.packets())
    frame = None
    for packet in chain(packets, [None]):  # None empties the decoder.
        for frame in video.stream.decode(packet):
            if frame.is_corrupt:
                raise UnreadableFile(video.path, "damaged video (a frame is only partly decoded)")
            yield frame
    if frame is None:
        raise UnreadableFile(video.path, "no frame can be decoded")


def seek_frames(
    video: VideoFile, timeline: Timeline, wanted: Sequence[int]
) -> Iterator[tuple[int, VideoFrame]]:
    """Yields the wanted frames of a newly opened file, skipping to the keyframe before each.

    ``wanted`` is ascending. Every frame on the way must carry the timestamp that the timeline gives
    its index, or ``InexactSeek`` is raised.
    """
    frames = decode_frames(video)
    upcoming = 0
    for index in wanted:
        earlier = bisect_right(timeline.keyframes, index)
        keyframe = timeline.keyframes[earlier - 1] if earlier else 0
        if keyframe > upcoming:
            frames = _decode_from(video, timeline.stamps[keyframe])
            upcoming = keyframe
        for stamp in timeline.stamps[upcoming : index + 1]:
            frame = next(frames, None)
            if frame is None or frame.pts != stamp:
                raise InexactSeek
        assert frame is not None
        upcoming = index + 1
        yield index, frame


def _decode_from(video: VideoFile, stamp: int) -> Iterator[VideoFrame]:
    video.container.seek(stamp, stream=video.stream)
    for frame in decode_frames(video):
        # A seek may land on an earlier keyframe.
        if frame.pts is None or frame.pts >= stamp:
            yield frame


class FrameConverter:
    """Makes upright RGB pictures with square pixels, of one size even if the stream's changes.

    Args:
        video: The open file.
        frame: Its first frame.
        short_side: What to scale the pictures to, if anything.
    """

    def __init__(self, video: VideoFile, frame: VideoFrame, short_side: int | None = None) -> None:
        width, height = video.size if all(video.size) else (frame.width, frame.height)
        shown_width = width * float(video.stream.sample_aspect_ratio or 1)
        scale = short_side / min(shown_width, height) if short_side else 1
        self._scaled_size = (max(round(shown_width * scale), 1), max(round(height * scale), 1))
        check_frame_size(video.path, *self._scaled_size)
        self._transpose, self._row_step, self._column_step = _orientation(frame)
        self._reformatter = VideoReformatter()
        # The height and width of the pictures.
        self.size = self._scaled_size if self._transpose else self._scaled_size[::-1]

    def __call__(self, frame: VideoFrame) -> np.ndarray:
        """Returns a uint8 (3, H, W) view."""
        # swscale refuses some transfer curves, though it is not asked to change the curve.
        frame.color_trc = ColorTrc.UNSPECIFIED
        # Planar output halves the cost of scaling, but without scaling it spoils the last columns.
        if (frame.width, frame.height) == self._scaled_size:
            packed = self._reformatter.reformat(frame, format="rgb24", threads=1)
            picture = packed.to_ndarray().transpose(2, 0, 1)
        else:
            width, height = self._scaled_size
            # swscale widens its bilinear filter when it shrinks, so this is antialiased.
            scaled = self._reformatter.reformat(
                frame, width, height, "gbrp", interpolation="BILINEAR", threads=1
            )
            green, blue, red = (
                np.frombuffer(plane, np.uint8).reshape(height, plane.line_size)[:, :width]
                for plane in scaled.planes
            )
            picture = np.stack([red, green, blue])
        if self._transpose:
            picture = picture.swapaxes(1, 2)
        return picture[:, :: self._row_step, :: self._column_step]


def _orientation(frame: VideoFrame) -> tuple[bool, int, int]:
    """The nearest quarter turn: whether to swap the axes, and the steps of rows and columns."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, 1, 1
    # The pixel at (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(bytes(cast(SupportsBytes, matrix)), dtype=np.int32)[:5].tolist()
    if abs(b) > abs(a):
        return True, int(math.copysign(1, b)), int(math.copysign(1, c))
    return False, int(math.copysign(1, d)), int(math.copysign(1, a))
