"""Decode a video's frames with their indices, from its start or by seeking."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import dropwhile

from av.video.frame import VideoFrame

from ...errors import UnreadableFile
from .container import VideoFile
from .timeline import Timeline


class InexactSeek(Exception):
    """After a seek the decoder gave other frames than the timeline promised."""


def decode_frames(video: VideoFile) -> Iterator[VideoFrame]:
    """The frames from the file's present position on, in the decoder's order."""
    # A recording may start before a keyframe, on frames that nobody can show.
    for packet in dropwhile(lambda packet: not packet.is_keyframe, video.packets()):
        yield from _undamaged(video, video.stream.decode(packet))
    yield from _undamaged(video, video.stream.decode(None))


def seek_frames(
    video: VideoFile, timeline: Timeline, wanted: Sequence[int]
) -> Iterator[tuple[int, VideoFrame]]:
    """The wanted frames (ascending) of a newly opened file, skipping to the keyframe before each.

    Every frame on the way must carry the timestamp that the timeline gives its index.
    """
    frames, upcoming = decode_frames(video), 0
    for index in wanted:
        earlier = bisect_right(timeline.keyframes, index)
        keyframe = timeline.keyframes[earlier - 1] if earlier else 0
        if keyframe > upcoming:
            frames, upcoming = _decode_from(video, timeline.stamps[keyframe]), keyframe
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


def _undamaged(video: VideoFile, frames: list[VideoFrame]) -> list[VideoFrame]:
    if any(frame.is_corrupt for frame in frames):
        raise UnreadableFile(video.path, "damaged video (a frame is only partly decoded)")
    return frames
