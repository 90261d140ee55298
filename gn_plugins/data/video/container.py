"""Opens a video with PyAV, and finds the times of its frames without decoding them.

Whatever goes wrong comes out as an ``UnreadableFile``.
"""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import av
import av.logging
import numpy as np
from av.container import InputContainer
from av.packet import Packet
from av.stream import Disposition
from av.video.stream import VideoStream

from ...errors import UnreadableFile

MAX_FRAME_PIXELS = 8192 * 8192

# Formats that hold their own pictures, unlike playlists and image sequences, which name files.
_CONTAINERS = (
    "mov,matroska,avi,flv,mpegts,mpeg,mpegvideo,asf,ogg,mxf,nut,ivf,dv,rm,gif,yuv4mpegpipe"
)
_BARE_STREAMS = "h264,hevc,m4v"
_STILL_IMAGE_BRANDS = {"avif", "heic", "heix", "mif1"}
# Before PyAV 19, a title that is not UTF-8 makes a file unreadable without this.
_LENIENT_METADATA: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__ < "19" else {}


# Formats that store each frame's own presentation time and an exact index. AVI does neither.
_SEEKABLE_FORMATS = {"mov", "matroska"}
_DEFAULT_RATE = 25
_UNKNOWN_AVI_SIZE = 0xFFFFFFFF  # written to a pipe


@dataclass(frozen=True)
class VideoFile:
    """An open file and the stream that a player would show."""

    path: str
    container: InputContainer
    stream: VideoStream
    size: tuple[int, int]  # width and height as stored, at the start
    ffmpeg_errors: list[tuple[int, str, str]]  # level, part of FFmpeg, message

    @property
    def format(self) -> str:
        return self.container.format.name.partition(",")[0]

    def packets(self) -> Iterator[Packet]:
        """The stream's packets that hold data, from the file's present position on."""
        for packet in self.container.demux(self.stream):
            if packet.size:
                yield packet
            elif packet.dts is None and packet.pos is None:
                # PyAV's end mark. Past it, PyAV fails on files in which new streams appeared.
                return


@contextmanager
def open_video(path: str | Path) -> Iterator[VideoFile]:
    """Open a local video. FFmpeg's errors inside the block come out as `UnreadableFile` too."""
    _check_file(path)
    with _ffmpeg_errors() as errors, _open_container(path) as container:
        stream = _main_stream(path, container)
        size = stream.codec_context.width, stream.codec_context.height
        check_frame_size(path, *size)
        # Decoder threads do not survive a fork, and hang loader workers.
        stream.codec_context.thread_count = 1
        # The decoder counts its own padding as pixels.
        stream.codec_context.options = {"max_pixels": str(2 * MAX_FRAME_PIXELS)}
        try:
            yield VideoFile(str(path), container, stream, size, errors)
        except av.FFmpegError as error:
            raise UnreadableFile(path, f"damaged or unsupported video ({error.strerror})") from None


def check_frame_size(path: str | Path, width: int, height: int) -> None:
    if width * height > MAX_FRAME_PIXELS:
        raise UnreadableFile(
            path, f"frames of {width}x{height} are past the limit of {MAX_FRAME_PIXELS:,} pixels"
        )


def _check_file(path: str | Path) -> os.stat_result:
    try:
        status = Path(path).stat()
    except (FileNotFoundError, NotADirectoryError, ValueError):
        raise UnreadableFile(path, "no such file") from None
    except OSError as error:
        raise UnreadableFile(path, f"cannot be read ({error.strerror})") from None
    if not stat.S_ISREG(status.st_mode):
        raise UnreadableFile(path, "not a file")
    if status.st_size == 0:
        raise UnreadableFile(path, "empty file")
    if not os.access(path, os.R_OK):
        raise UnreadableFile(path, "no permission to read it")
    return status


@contextmanager
def _ffmpeg_errors() -> Iterator[list[tuple[int, str, str]]]:
    """Collect FFmpeg's error messages, which importing torchvision sends to the terminal."""
    level = av.logging.get_level()
    skip_repeated = av.logging.get_skip_repeated()
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)
    try:
        with av.logging.Capture() as messages:
            yield messages
    finally:
        av.logging.set_level(level)
        av.logging.set_skip_repeated(skip_repeated)


def _open_container(path: str | Path) -> InputContainer:
    try:
        # Not `options`: with those PyAV crashes on formats whose streams appear late, such as FLV.
        return av.open(
            f"file:{Path(path).absolute()}",
            container_options={
                "protocol_whitelist": "file",
                "format_whitelist": f"{_CONTAINERS},{_BARE_STREAMS}",
            },
            **_LENIENT_METADATA,
        )
    except av.error.ArgumentError:
        raise UnreadableFile(path, "not a video (a still image, sound or a playlist?)") from None
    except av.FFmpegError:
        raise UnreadableFile(path, "not a video, or its header or index is missing") from None


def _main_stream(path: str | Path, container: InputContainer) -> VideoStream:
    if container.metadata.get("major_brand") in _STILL_IMAGE_BRANDS:
        raise UnreadableFile(path, "a still image, not a video")
    streams = [s for s in container.streams.video if not s.disposition & Disposition.attached_pic]
    if not streams:
        raise UnreadableFile(path, "no video stream")
    stream = max(streams, key=lambda s: bool(s.disposition & Disposition.default))
    if stream.codec_context is None:
        raise UnreadableFile(path, "FFmpeg has no decoder for its video")
    return stream


@dataclass(frozen=True)
class Timeline:
    """What is known of each frame, in the order shown."""

    seconds: np.ndarray  # from the first frame
    stamps: list[int]  # presentation timestamps; empty unless seeking by them is exact
    keyframes: list[int]  # indices of the frames that decoding can start from
    size: tuple[int, int]  # as in VideoFile

    def __len__(self) -> int:
        return len(self.seconds)


def timeline_of(path: str | Path) -> Timeline:
    """Scans a file, unless this process has just done so. A long one would take seconds a clip."""
    status = _check_file(path)
    return _timeline(str(path), (status.st_ino, status.st_size, status.st_ctime_ns))


@lru_cache(256)
def _timeline(path: str, _version: tuple[int, ...]) -> Timeline:
    with open_video(path) as video:
        return scan(video)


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
        if not key_stamps or packet.is_discard:
            continue
        # Frames shown before the first keyframe refer to others that a trim has cut off.
        if packet.pts is None or key_stamps[0] is None or packet.pts >= key_stamps[0]:
            stamps.append(packet.pts)
    _check_complete(video, packets)
    if not stamps:
        raise UnreadableFile(video.path, "no frames")
    if video.format == "gif" and len(stamps) == 1:
        raise UnreadableFile(video.path, "a still image, not a video")

    ordered = _distinct_in_order(stamps) if video.format in _SEEKABLE_FORMATS else []
    keys = set(key_stamps)
    keyframes = [index for index, stamp in enumerate(ordered) if stamp in keys]
    return Timeline(frame_seconds(video, stamps), ordered, keyframes, video.size)


def frame_seconds(video: VideoFile, stamps: Sequence[int | None]) -> np.ndarray:
    """When each frame is shown. Without a usable timestamp for each, the stream's rate decides."""
    ordered = _distinct_in_order(stamps)
    if ordered and video.stream.time_base:
        return (np.array(ordered, dtype=np.float64) - ordered[0]) * float(video.stream.time_base)
    rate = video.stream.guessed_rate or video.stream.average_rate or _DEFAULT_RATE
    return np.arange(len(stamps)) / float(rate)


def _distinct_in_order(stamps: Sequence[int | None]) -> list[int]:
    ordered = sorted({stamp for stamp in stamps if stamp is not None})
    if len(ordered) == len(stamps):
        return ordered
    return []


def _check_complete(video: VideoFile, packets: int) -> None:
    stream = video.stream
    if video.format in ("mov", "avi") and packets < len(stream.index_entries):
        indexed = sum(entry.size > 0 for entry in stream.index_entries)
        if packets < indexed:
            raise UnreadableFile(
                video.path, f"cut short or damaged: holds {packets} of {indexed} frames"
            )
    # A cut AVI has lost its index, which comes last.
    if video.format == "avi":
        with Path(video.path).open("rb") as file:
            declared_size = int.from_bytes(file.read(8)[4:], "little")
        if video.container.size < declared_size < _UNKNOWN_AVI_SIZE:
            raise UnreadableFile(video.path, f"cut short after {packets} frames")
    # Matroska's reader steps over damage, and says so only in the log.
    if video.format == "matroska":
        for _, part, message in video.ffmpeg_errors:
            if part == video.container.format.name:
                raise UnreadableFile(video.path, f"cut short or damaged ({message.strip()})")
