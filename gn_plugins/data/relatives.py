"""Finds the files that show nearly the same: frames of one video, and augmented copies of one photo."""

import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

from ..errors import UnreadableFile
from ..progress import progress
from .image import read_thumbnail
from .records import Record
from .video.clips import read_clips

_SIDE = 16
_ALIKE = 0.9
# Each file is compared with this many that follow it by name, so time grows only with the number of files.
_NEIGHBOURS, _BLOCK = 8192, 512
# Roboflow's photo_jpg.rf.HASH.jpg, and the usual marks of augmentation.
_COPY_MARK = re.compile(
    r"(_[a-z]{3,4}\.rf\.\w+|[ _-](aug|augmented|flip|flipped|mirror|mirrored|rot|rotated|copy)[ _-]?\d*)+$",
    re.I,
)


def original_name(record: Record) -> str:
    """The name without its extension, and without what marks a copy."""
    return _COPY_MARK.sub("", re.sub(r"\.\w{2,4}$", "", record["name"]))


def series_name(record: Record) -> str:
    """Without the number at its end too, which leaves the name of a frame's video."""
    return original_name(record).rstrip("0123456789")


def in_natural_order(records: Sequence[Record], places: Sequence[int]) -> list[int]:
    """So that frame 9 comes before frame 10."""
    return sorted(
        places, key=lambda place: re.sub(r"\d+", lambda n: n[0].zfill(20), records[place]["name"])
    )


def looks_of(records: Sequence[Record], kind: str) -> np.ndarray:
    """A thumbnail of each file, less what all have in common, such as a fixed camera's background."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        thumbnails = pool.map(_thumbnail, records, [kind] * len(records))
        looks = np.stack([*progress(thumbnails, "Looking for copies", total=len(records))]).astype(
            np.float32
        )
    looks -= looks.mean(axis=(1, 2), keepdims=True)
    common = looks.mean(axis=0)
    looks -= (common + common[:, ::-1]) / 2
    return looks / np.linalg.norm(looks, axis=(1, 2), keepdims=True).clip(1e-6)


def lookalikes(looks: np.ndarray) -> Iterator[tuple[int, int]]:
    """Pairs of positions that connect all thumbnails that are alike, in a mirror or not."""
    plain, mirrored = (own.reshape(len(looks), -1) for own in (looks, looks[:, :, ::-1]))
    for start in range(0, len(looks), _BLOCK):
        others = plain[start : start + _NEIGHBOURS].T
        alike = (
            np.maximum(*(own[start : start + _BLOCK] @ others for own in (plain, mirrored)))
            > _ALIKE
        )
        for row, own in enumerate(np.triu(alike, 1)):
            yield from ((start + row, start + column) for column in own.nonzero()[0][:8].tolist())


def _thumbnail(record: Record, kind: str) -> np.ndarray:
    try:
        if kind != "video":
            return read_thumbnail(record["file_name"], _SIDE)
        frame = read_clips(record["file_name"], 1, 1, 1, short_side=2 * _SIDE)[0, :, 0]
        return read_thumbnail(Image.fromarray(frame.permute(1, 2, 0).numpy()), _SIDE)
    except UnreadableFile:  # Whoever decodes it reports that.
        return np.zeros((_SIDE, _SIDE), np.float32)
