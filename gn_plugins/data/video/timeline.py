"""Count a video's frames and find their times from its packets, without decoding."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...errors import UnreadableFile
from .container import VideoFile

# Formats that store each frame's own presentation time and an exact index. AVI does neither.
_SEEKABLE_FORMATS = {"mov", "matroska"}
_DEFAULT_RATE = 25
_UNKNOWN_AVI_SIZE = 0xFFFFFFFF  # written to a pipe


@dataclass(frozen=True)
class Timeline:
    """What is known of each frame, in the order shown."""

    seconds: np.ndarray  # from the first frame
    stamps: list[int]  # presentation timestamps; empty unless seeking by them is exact
    keyframes: list[int]  # indices of the frames that decoding can start from

    def __len__(self) -> int:
        return len(self.seconds)


def scan(video: VideoFile) -> Timeline:
    """Read every packet once. Refuses a file that is cut short or whose structure is damaged."""
    stamps: list[int | None] = []
    key_stamps: list[int | None] = []
    packets = 0
    for packet in video.packets():
        if packet.is_corrupt:
            raise UnreadableFile(video.path, f"cut short or damaged near frame {packets}")
        packets += 1
        if packet.is_keyframe:
            key_stamps.append(packet.pts)
        if key_stamps and not packet.is_discard and not _precedes(packet.pts, key_stamps[0]):
            stamps.append(packet.pts)
    _check_complete(video, packets)
    if not stamps:
        raise UnreadableFile(video.path, "no frames")
    if video.format == "gif" and len(stamps) == 1:
        raise UnreadableFile(video.path, "a still image, not a video")

    ordered = _distinct_in_order(stamps) if video.format in _SEEKABLE_FORMATS else []
    keys = set(key_stamps)
    keyframes = [index for index, stamp in enumerate(ordered) if stamp in keys]
    return Timeline(frame_seconds(video, stamps), ordered, keyframes)


def frame_seconds(video: VideoFile, stamps: Sequence[int | None]) -> np.ndarray:
    """When each frame is shown. Without a usable timestamp for each, the stream's rate decides."""
    ordered = _distinct_in_order(stamps)
    if ordered and video.stream.time_base:
        return (np.array(ordered, dtype=np.float64) - ordered[0]) * float(video.stream.time_base)
    rate = video.stream.guessed_rate or video.stream.average_rate or _DEFAULT_RATE
    return np.arange(len(stamps)) / float(rate)


def _precedes(stamp: int | None, first_key_stamp: int | None) -> bool:
    """Frames shown before the first keyframe refer to others that a trim has cut off."""
    return stamp is not None and first_key_stamp is not None and stamp < first_key_stamp


def _distinct_in_order(stamps: Sequence[int | None]) -> list[int]:
    ordered = sorted({stamp for stamp in stamps if stamp is not None})
    return ordered if len(ordered) == len(stamps) else []


def _check_complete(video: VideoFile, packets: int) -> None:
    stream = video.stream
    if video.format in ("mov", "avi") and packets < len(stream.index_entries):
        indexed = sum(entry.size > 0 for entry in stream.index_entries)
        if packets < indexed:
            raise UnreadableFile(
                video.path, f"cut short or damaged: holds {packets} of {indexed} frames"
            )
    # A cut AVI has lost its index, which comes last.
    if video.format == "avi" and _unfinished_avi(video):
        raise UnreadableFile(video.path, f"cut short after {packets} frames")
    # Matroska's reader steps over damage, and says so only in the log.
    if video.format == "matroska":
        for _, part, message in video.ffmpeg_errors:
            if part == video.container.format.name:
                raise UnreadableFile(video.path, f"cut short or damaged ({message.strip()})")


def _unfinished_avi(video: VideoFile) -> bool:
    """Whether the file is shorter than its header says."""
    with Path(video.path).open("rb") as file:
        declared = int.from_bytes(file.read(8)[4:], "little")
    return video.container.size < declared < _UNKNOWN_AVI_SIZE
