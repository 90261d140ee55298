"""Reads clips from a video file or a folder of numbered frames, and writes small videos."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import torch
from av.video.frame import VideoFrame
from PIL import Image

from ...errors import UnreadableFile
from ..image import read_picture
from ..media import IMAGE_SUFFIXES, natural_key, suffix_of, visible_entries
from .container import VideoFile, frame_seconds, open_video, timeline_of
from .frames import FrameConverter, InexactSeek, decode_frames, seek_frames

# read_clips decodes videos up to this long to their end, which finds damage between clips too.
MAX_FRAMES_DECODED_WHOLE = 2000


# Matroska rounds times to milliseconds, and a frame due on a tick must not miss it.
_TIME_TOLERANCE = 1.1e-3
# Without the last, a CPU with AVX-512 encodes the same frames differently each time.
_X264_OPTIONS = {"crf": "18", "preset": "veryfast", "x264-params": "cpu-independent=1"}


class VideoInfo(NamedTuple):
    """The number of frames, and their size as shown."""

    frames: int
    height: int
    width: int


@dataclass(frozen=True)
class ClipSampler:
    """Chooses windows of ``num_frames * stride`` frames, counted at ``fps`` if that is given."""

    num_frames: int
    stride: int
    fps: float | None = None
    num_clips: int = 1
    # Where a single training clip starts, from 0 to 1. Without it, the clips are spread evenly.
    position: float | None = None

    def frame_indices(self, seconds: np.ndarray) -> np.ndarray:
        """Returns (clips, T) indices into frames shown at these times. A short video loops."""
        length = len(seconds)
        if self.fps is not None and length > 1:
            # The last frame is taken to last as long as a typical one.
            duration = float(seconds[-1] + np.median(np.diff(seconds)))
            length = max(round(duration * self.fps), 1)
        last = max(length - self.num_frames * self.stride, 0)
        if self.position is not None:
            starts = [min(int(self.position * (last + 1)), last)]
        elif self.num_clips == 1:
            starts = [last // 2]
        else:
            starts = [round(clip * last / (self.num_clips - 1)) for clip in range(self.num_clips)]
        ticks = np.add.outer(starts, self.stride * np.arange(self.num_frames)) % length
        if self.fps is None:
            return ticks
        return np.searchsorted(seconds, ticks / self.fps + _TIME_TOLERANCE, side="right") - 1


def read_clips(
    path: str | Path,
    num_frames: int,
    stride: int,
    num_clips: int,
    *,
    short_side: int | None = None,
    fps: float | None = None,
) -> torch.Tensor:
    """Reads clips that are spread evenly over a whole video. Raises ``UnreadableFile``.

    A clip spans ``num_frames * stride`` frames, and a video that is shorter than that loops.

    Args:
        path: A video file, or a folder of numbered frames.
        num_frames: The number of frames T in each clip.
        stride: The step between a clip's frames.
        num_clips: The number of clips. A single one is centred.
        short_side: What to scale the frames' short side to. By default they keep their size.
        fps: The rate to resample the video to first. By default it keeps its own.

    Returns:
        uint8 RGB (clips, 3, T, H, W).
    """
    arguments = {
        "num_frames": num_frames,
        "stride": stride,
        "num_clips": num_clips,
        "short_side": short_side,
        "fps": fps,
    }
    for name, value in arguments.items():
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} must be positive, not {value}")
    return sample_clips(path, ClipSampler(num_frames, stride, fps, num_clips), short_side)


def clips_of_frames(
    frames: np.ndarray, num_frames: int, stride: int, num_clips: int, short_side: int
) -> torch.Tensor:
    """Like ``read_clips``, from uint8 RGB ``frames`` (T, H, W, 3) that are in memory.

    Returns:
        uint8 RGB (clips, 3, T, H, W).
    """
    indices = ClipSampler(num_frames, stride, None, num_clips).frame_indices(np.arange(len(frames)))
    sides = frames.shape[1:3]
    height, width = (int(short_side * side / min(sides) + 0.5) for side in sides)
    return _stack_pictures(lambda index: Image.fromarray(frames[index]), indices, (width, height))


def spatial_crops(clips: torch.Tensor, count: int) -> torch.Tensor:
    """Returns ``clips`` (N, 3, T, H, W) whole for a ``count`` of 1.

    For 3 it returns the squares at the start, the middle and the end of their long side.
    """
    if count == 1:
        return clips
    side, long_side = sorted(clips.shape[-2:])
    long_dim = -1 if clips.shape[-1] == long_side else -2
    spare = long_side - side
    return torch.cat([clips.narrow(long_dim, start, side) for start in (0, spare // 2, spare)])


def probe_video(path: str | Path, decode: bool = False) -> VideoInfo:
    """Returns a video's length and size. Raises ``UnreadableFile``.

    Args:
        path: A video file, or a folder of numbered frames.
        decode: Whether to decode every frame. Otherwise the packets are counted, and only the first
            frame is decoded.
    """
    if Path(path).is_dir():
        paths, width, height = _probe_folder(path)
        if decode:
            for frame_path in paths[1:]:
                _read_frame(path, frame_path)
        return VideoInfo(len(paths), height, width)
    count = len(timeline_of(path))
    with open_video(path) as video:
        frames = decode_frames(video)
        size = FrameConverter(video, next(frames)).size
        if decode:
            count = 1 + sum(1 for _ in frames)
        return VideoInfo(count, *size)


def write_video(path: str | Path, frames: np.ndarray, fps: int = 25) -> None:
    """Writes uint8 RGB (T, H, W, 3) frames as H.264 in an MP4 file."""
    height, width = frames.shape[1:3]
    with av.open(f"file:{Path(path).absolute()}", "w", format="mp4") as container:
        stream = container.add_stream(
            "libx264", fps, _X264_OPTIONS, width=width, height=height, thread_count=1
        )
        if height % 2 or width % 2:  # Halved chroma plays everywhere, but needs even sides.
            stream.pix_fmt = "yuv444p"
        for picture in frames:
            container.mux(stream.encode(VideoFrame.from_ndarray(picture, format="rgb24")))
        container.mux(stream.encode(None))


def sample_clips(path: str | Path, sampler: ClipSampler, short_side: int | None) -> torch.Tensor:
    """Like ``read_clips``. For a training clip no more is decoded than it needs."""
    if Path(path).is_dir():
        return _read_folder(path, sampler, short_side)
    timeline = timeline_of(path)
    indices = sampler.frame_indices(timeline.seconds)

    thorough = sampler.position is None  # In training, speed counts for more than finding damage.
    if timeline.stamps and not (thorough and len(timeline) <= MAX_FRAMES_DECODED_WHOLE):
        # A failure may be the seek's fault, so decoding from the start has the last word.
        with suppress(InexactSeek, UnreadableFile), open_video(path) as video:
            frames = seek_frames(video, timeline, np.unique(indices).tolist())
            return _gather(video, frames, indices, short_side)

    limit = None if thorough else int(indices.max()) + 1
    with open_video(path) as video:
        stamps: list[int | None] = []
        decoded = islice(_record_stamps(decode_frames(video), stamps), limit)
        clips = _gather(video, enumerate(decoded), indices, short_side)
        if len(stamps) == (limit or len(timeline)):
            return clips
        seconds = frame_seconds(video, stamps)

    # Some healthy files do not hold one frame a packet. Now the true count is known.
    del clips
    indices = sampler.frame_indices(seconds)
    with open_video(path) as video:
        decoded = islice(decode_frames(video), indices.max() + 1)
        return _gather(video, enumerate(decoded), indices, short_side)


def _record_stamps(frames: Iterable[VideoFrame], stamps: list[int | None]) -> Iterator[VideoFrame]:
    for frame in frames:
        stamps.append(frame.pts)
        yield frame


def _gather(
    video: VideoFile,
    frames: Iterable[tuple[int, VideoFrame]],
    indices: np.ndarray,
    short_side: int | None,
) -> torch.Tensor:
    """Convert each wanted frame once, and copy it to every place that it has in the clips."""
    places = defaultdict(list)
    for (clip, time), index in np.ndenumerate(indices):
        places[int(index)].append((clip, slice(None), time))
    convert = None
    clips = np.empty(0, dtype=np.uint8)
    for index, frame in frames:
        if convert is None:
            convert = FrameConverter(video, frame, short_side)
            clips = np.empty((len(indices), 3, indices.shape[1], *convert.size), dtype=np.uint8)
        if index in places:
            first, *others = places[index]
            clips[first] = convert(frame)
            for place in others:
                clips[place] = clips[first]
    return torch.from_numpy(clips)


def frames_in(folder: str | Path) -> list[str]:
    """Returns the paths of a folder's frames, in the order of their numbers."""
    # mmaction2 keeps optical flow beside them.
    paths = [
        entry.path
        for entry in visible_entries(str(folder))
        if suffix_of(entry.name) in IMAGE_SUFFIXES and not entry.name.startswith("flow_")
    ]
    return sorted(paths, key=natural_key)


def _probe_folder(folder: str | Path) -> tuple[list[str], int, int]:
    """Returns the frames' files, and the width and height of the first."""
    paths = frames_in(folder)
    if not paths:
        raise UnreadableFile(folder, "the folder has no frames")
    return paths, *_read_frame(folder, paths[0]).size


def _read_folder(folder: str | Path, sampler: ClipSampler, short_side: int | None) -> torch.Tensor:
    if sampler.fps is not None:
        raise UnreadableFile(
            folder, "a folder of frames has no frame rate, so set INPUT.VIDEO.FPS 0"
        )
    paths, width, height = _probe_folder(folder)
    scale = short_side / min(width, height) if short_side else 1
    size = round(width * scale), round(height * scale)
    indices = sampler.frame_indices(np.arange(len(paths)))
    return _stack_pictures(lambda index: _read_frame(folder, paths[index]), indices, size)


def _stack_pictures(
    read: Callable[[int], Image.Image], indices: np.ndarray, size: tuple[int, int]
) -> torch.Tensor:
    """Reads each frame of ``indices`` (clips, T) once, and returns (clips, 3, T, H, W)."""
    wanted, places = np.unique(indices, return_inverse=True)
    frames = np.stack(
        [np.asarray(read(index).resize(size, Image.Resampling.BILINEAR)) for index in wanted]
    )
    clips = torch.from_numpy(frames[places.reshape(indices.shape)])
    return clips.permute(0, 4, 1, 2, 3).contiguous()


def _read_frame(folder: str | Path, path: str) -> Image.Image:
    try:
        return read_picture(path)
    except UnreadableFile as error:
        raise UnreadableFile(folder, f"{Path(path).name}: {error.reason}") from None
