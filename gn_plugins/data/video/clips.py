"""Read clips from video files by frame index, and write small videos."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import torch
from av.video.frame import VideoFrame
from PIL import Image

from ...errors import UnreadableFile
from .container import VideoFile, open_video
from .frame_folder import probe_frames, read_frames
from .frames import InexactSeek, decode_frames, seek_frames
from .picture import PictureMaker
from .timeline import frame_seconds, scan
from .windows import Windows, even_starts, start_at

# `read_clips` decodes videos up to this long to their end, which finds damage between the clips too.
MAX_FRAMES_DECODED_WHOLE = 2000


class VideoInfo(NamedTuple):
    """The number of frames, and their size as shown."""

    frames: int
    height: int
    width: int


def read_clips(
    path: str | Path,
    num_frames: int,
    stride: int,
    num_clips: int,
    *,
    short_side: int | None = None,
    fps: float | None = None,
) -> torch.Tensor:
    """Returns clips that are spread evenly over the whole video, as uint8 RGB (clips, 3, T, H, W).

    A window spans `num_frames * stride` frames, after resampling to `fps` if that is given. A single
    clip is centred, and a video shorter than a window loops. Raises `UnreadableFile`.
    """
    if num_clips < 1:
        raise ValueError(f"num_clips must be positive, not {num_clips}")
    windows = Windows(num_frames, stride, fps, partial(even_starts, num_clips))
    return _read(path, windows, short_side, thorough=True)


def clips_of_frames(
    frames: np.ndarray, num_frames: int, stride: int, num_clips: int, short_side: int
) -> torch.Tensor:
    """As ``read_clips``, from uint8 RGB frames (T, H, W, 3) that are in memory."""
    indices = Windows(num_frames, stride, None, partial(even_starts, num_clips)).frame_indices(
        np.arange(len(frames))
    )
    height, width = (
        int(short_side * side / min(frames.shape[1:3]) + 0.5) for side in frames.shape[1:3]
    )
    pictures = [
        Image.fromarray(frames[i]).resize((width, height), Image.Resampling.BILINEAR)
        for i in indices.ravel()
    ]
    clips = torch.from_numpy(np.stack([*map(np.asarray, pictures)])).unflatten(0, indices.shape)
    return clips.permute(0, 4, 1, 2, 3).contiguous()


def read_random_clip(
    path: str | Path,
    num_frames: int,
    stride: int,
    position: float,
    *,
    short_side: int | None = None,
    fps: float | None = None,
) -> torch.Tensor:
    """A training clip as uint8 RGB (3, T, H, W). A uniform `position` gives a uniform start.

    Decodes no more than the window needs, so damage to other frames goes unseen.
    """
    if not 0 <= position < 1:
        raise ValueError(f"position must lie in [0, 1), not {position}")
    windows = Windows(num_frames, stride, fps, partial(start_at, position))
    return _read(path, windows, short_side, thorough=False)[0]


def probe_video(path: str | Path, decode: bool = False) -> VideoInfo:
    """Count the packets and decode the first frame, or with `decode` all of them."""
    if Path(path).is_dir():
        paths, width, height = probe_frames(path, decode)
        return VideoInfo(len(paths), height, width)
    with open_video(path) as video:
        count = len(scan(video))
    with open_video(path) as video:
        frames = decode_frames(video)
        first = next(frames, None)
        if first is None:
            raise UnreadableFile(path, "no frame can be decoded")
        size = PictureMaker(video, first).size
        return VideoInfo(1 + sum(1 for _ in frames) if decode else count, *size)


def write_video(path: str | Path, frames: np.ndarray, fps: float = 25) -> None:
    """Write uint8 RGB (T, H, W, 3) frames as H.264 in an MP4 file."""
    if frames.dtype != np.uint8 or frames.ndim != 4 or frames.shape[3] != 3 or not frames.size:
        raise ValueError(f"frames must be uint8 (T, H, W, 3), not {frames.dtype} {frames.shape}")
    height, width = frames.shape[1:3]
    with av.open(f"file:{Path(path).absolute()}", "w", format="mp4") as container:
        rate = Fraction(fps).limit_denominator(1001)
        stream = container.add_stream("libx264", rate, options={"crf": "18", "preset": "veryfast"})
        encoder = stream.codec_context
        encoder.height, encoder.width = height, width
        # Halved chroma plays everywhere, but needs even sides.
        encoder.pix_fmt = "yuv444p" if height % 2 or width % 2 else "yuv420p"
        encoder.thread_count = 1
        for picture in frames:
            frame = VideoFrame.from_ndarray(np.ascontiguousarray(picture), format="rgb24")
            container.mux(stream.encode(frame.reformat(format=encoder.pix_fmt, threads=1)))
        container.mux(stream.encode(None))


def _read(
    path: str | Path, windows: Windows, short_side: int | None, thorough: bool
) -> torch.Tensor:
    if short_side is not None and short_side < 1:
        raise ValueError(f"short_side must be positive, not {short_side}")
    if Path(path).is_dir():
        return read_frames(path, windows, short_side)
    with open_video(path) as video:
        timeline = scan(video)
    indices = windows.frame_indices(timeline.seconds)

    if timeline.stamps and not (thorough and len(timeline) <= MAX_FRAMES_DECODED_WHOLE):
        # A failure may be the seek's fault and not the file's, so decoding from the start has the last word.
        with suppress(InexactSeek, UnreadableFile), open_video(path) as video:
            frames = seek_frames(video, timeline, np.unique(indices).tolist())
            return _gather(video, frames, indices, short_side)

    needed = len(timeline) if thorough else int(indices.max()) + 1
    with open_video(path) as video:
        stamps: list[int | None] = []
        decoded = islice(_noting_stamps(decode_frames(video), stamps), None if thorough else needed)
        clips = _gather(video, enumerate(decoded), indices, short_side)
        if len(stamps) == needed:
            return clips
        if not stamps:
            raise UnreadableFile(path, "no frame can be decoded")
        seconds = frame_seconds(video, stamps)

    # Some healthy files do not hold one frame a packet. Now the true count is known.
    del clips
    indices = windows.frame_indices(seconds)
    with open_video(path) as video:
        return _gather(
            video, enumerate(islice(decode_frames(video), indices.max() + 1)), indices, short_side
        )


def _noting_stamps(frames: Iterable[VideoFrame], stamps: list[int | None]) -> Iterator[VideoFrame]:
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
    make_picture, clips = None, np.empty(0, dtype=np.uint8)
    for index, frame in frames:
        if make_picture is None:
            make_picture = PictureMaker(video, frame, short_side)
            clips = np.empty(
                (len(indices), 3, indices.shape[1], *make_picture.size), dtype=np.uint8
            )
        if index in places:
            first, *others = places[index]
            clips[first] = make_picture(frame)
            for place in others:
                clips[place] = clips[first]
    return torch.from_numpy(clips)
