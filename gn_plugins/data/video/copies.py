"""Reads training clips from a cached copy of a video, in which each frame is a JPEG of its own."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from ...errors import UnreadableFile
from ..copies import Copy, from_jpeg, read_copy, to_jpeg
from ..records import Record
from .clips import MAX_FRAMES_DECODED_WHOLE, ClipSampler, sample_clips
from .container import open_video, timeline_of
from .frames import FrameConverter, decode_frames

# A smaller video is quick to decode, and has no detail to spare for JPEG.
_SMALLEST_SIDE = 144


def read_training_clip(
    record: Record, sampler: ClipSampler, side: int, largest_side: int, gigabytes: float
) -> torch.Tensor:
    """Reads one clip. Raises ``UnreadableFile``.

    Args:
        record: Names a video file, or a folder of numbered frames.
        sampler: Chooses the frames.
        side: The short side that this clip needs.
        largest_side: The longest that any clip needs.
        gigabytes: The bound of the cache. With 0, no copy is used.

    Returns:
        uint8 RGB (3, T, H, W), with a short side of ``side`` or else with that of the copy.
    """
    path = record["file_name"]
    if not gigabytes or Path(path).is_dir():
        return sample_clips(path, sampler, side)[0]

    def pick(read: Callable[[str], bytes]) -> list[bytes]:
        seconds = np.frombuffer(read("seconds"))
        if not len(seconds):
            return []
        return [read(str(index)) for index in sampler.frame_indices(seconds)[0]]

    make = partial(_copy_video, path, largest_side)
    frames = read_copy(record, largest_side, gigabytes, make, pick)
    if not frames:
        copy_side = _side_of_copy(path, largest_side)
        clip = sample_clips(path, sampler, copy_side or side)[0]
        if not copy_side:
            return clip
        frames = [_encode(frame) for frame in clip.numpy().swapaxes(0, 1)]
    pixels = np.stack([np.asarray(from_jpeg(frame)) for frame in frames])
    return torch.from_numpy(pixels).permute(3, 0, 1, 2)


def _side_of_copy(path: str, largest_side: int) -> int:
    """Returns 0 for a video that is too small to be copied, or too long to repay the work."""
    timeline = timeline_of(path)
    own_side = min(timeline.size)
    if own_side < _SMALLEST_SIDE or len(timeline) > MAX_FRAMES_DECODED_WHOLE:
        return 0
    return min(own_side, largest_side)


def _copy_video(path: str, largest_side: int, room: float) -> Copy | None:
    """The copy of a damaged video is empty, which spares each later clip this attempt."""
    side = _side_of_copy(path, largest_side)
    seconds = timeline_of(path).seconds
    if not side or len(seconds) * side**2 > room:  # JPEG takes about half of that.
        return None
    frames = {}
    convert = None
    with suppress(UnreadableFile), open_video(path) as video:
        for index, frame in enumerate(decode_frames(video)):
            convert = convert or FrameConverter(video, frame, side)
            frames[str(index)] = _encode(convert(frame))
    if len(frames) != len(seconds):
        return {"seconds": b""}
    return {"seconds": seconds.tobytes(), **frames}


def _encode(planes: np.ndarray) -> bytes:
    """From uint8 (3, H, W)."""
    return to_jpeg(Image.merge("RGB", [Image.fromarray(plane) for plane in planes]), quality=92)
