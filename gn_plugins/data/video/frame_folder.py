"""A video that is stored as a folder of numbered images."""

import re
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from ...errors import UnreadableFile
from ..image import read_picture
from ..media import IMAGE_SUFFIXES, suffix_of, visible_entries
from .windows import Windows


def frames_in(folder: str | Path) -> list[str]:
    """In the order of their numbers, so that 10 follows 9. mmaction2 keeps optical flow beside them."""
    entries = [
        e
        for e in visible_entries(str(folder))
        if suffix_of(e.name) in IMAGE_SUFFIXES and not e.name.startswith("flow_")
    ]
    return [
        e.path
        for e in sorted(
            entries, key=lambda e: re.sub(r"\d+", lambda digits: digits[0].zfill(20), e.name)
        )
    ]


def read_frames(folder: str | Path, windows: Windows, short_side: int | None) -> torch.Tensor:
    """uint8 RGB (clips, 3, T, H, W)."""
    if windows.fps is not None:
        raise UnreadableFile(
            folder, "a folder of frames has no frame rate, so set INPUT.VIDEO.FPS 0"
        )
    paths, width, height = probe_frames(folder)
    scale = short_side / min(width, height) if short_side else 1
    size = round(width * scale), round(height * scale)
    indices = windows.frame_indices(np.arange(len(paths)))
    wanted, places = np.unique(indices, return_inverse=True)
    frames = np.stack(
        [
            np.asarray(_frame(folder, paths[i]).resize(size, Image.Resampling.BILINEAR))
            for i in wanted
        ]
    )
    return (
        torch.from_numpy(frames[places.reshape(indices.shape)]).permute(0, 4, 1, 2, 3).contiguous()
    )


def probe_frames(folder: str | Path, decode: bool = False) -> tuple[list[str], int, int]:
    """The frames' files, and the width and height of the first. ``decode`` tries them all."""
    if not (paths := frames_in(folder)):
        raise UnreadableFile(folder, "the folder has no frames")
    sizes = [_frame(folder, path).size for path in paths[: None if decode else 1]]
    return paths, *sizes[0]


def _frame(folder: str | Path, path: str) -> Image.Image:
    try:
        return read_picture(path)
    except UnreadableFile as error:
        raise UnreadableFile(folder, f"{Path(path).name}: {error.reason}") from None
