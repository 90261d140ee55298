"""Open a video file with PyAV, and turn whatever goes wrong into an `UnreadableFile`."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import av.logging
from av.container import InputContainer
from av.packet import Packet
from av.stream import Disposition
from av.video.stream import VideoStream

from ...errors import UnreadableFile

MAX_FRAME_PIXELS = 8192 * 8192

# Formats that hold their own pictures. Playlists and image sequences, which name other files, are not here.
_CONTAINERS = (
    "mov,matroska,avi,flv,mpegts,mpeg,mpegvideo,asf,ogg,mxf,nut,ivf,dv,rm,gif,yuv4mpegpipe"
)
_BARE_STREAMS = "h264,hevc,m4v"
_STILL_IMAGE_BRANDS = {"avif", "heic", "heix", "mif1"}
# Before PyAV 19, a title that is not UTF-8 makes a file unreadable without this.
_LENIENT_METADATA: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__ < "19" else {}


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


def _check_file(path: str | Path) -> None:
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


@contextmanager
def _ffmpeg_errors() -> Iterator[list[tuple[int, str, str]]]:
    """Collect FFmpeg's error messages, which importing torchvision sends to the terminal."""
    level, skip_repeated = av.logging.get_level(), av.logging.get_skip_repeated()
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
