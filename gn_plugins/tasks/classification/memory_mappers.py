"""Mappers for small samples, which are held in memory since reading a file would outlast their step."""

import math
import random
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from PIL import Image, ImageOps
from torch import Tensor

from ...data.image import read_picture
from ...data.records import Record, Sample
from ...errors import InputError

_CACHED_IMAGES = 100_000


class VectorMapper:
    """An MLP's input. An image file is cut to the square, grey or RGB, that has as many values."""

    def __init__(self, cfg: CfgNode, training: bool) -> None:
        self.size, self.training = cfg.MODEL.MLP.INPUT_SIZE, training
        self.value_range = tuple(cfg.INPUT.VALUE_RANGE)

    def __call__(self, record: Record) -> Sample:
        values = (
            record["values"]
            if "values" in record
            else self._pixels(record.get("picture") or record["file_name"])
        )
        if values.size != self.size:
            raise InputError(f"The model takes {self.size} values, and not {values.size}.")
        vector = torch.from_numpy(values.reshape(-1))
        return (
            {"image": vector, "label": record["label"]}
            if self.training
            else {"views": vector[None]}
        )

    def _pixels(self, path: Any) -> np.ndarray:
        for mode in ("L", "RGB"):
            side = math.isqrt(self.size // len(mode))
            if side**2 * len(mode) == self.size:
                return small_image(path, side, self.value_range, mode)
        raise InputError(
            f"The model takes {self.size} values, which is no square image. Give it a table."
        )


def small_image(
    source: Any, side: int, value_range: tuple[float, ...], mode: str = "RGB"
) -> np.ndarray:
    """The middle square of an image, shrunk to ``side``. A file is decoded only once."""
    return (_shrunk_file if isinstance(source, str) else _shrunk)(source, side, value_range, mode)


def _shrunk(source: Any, side: int, value_range: tuple[float, ...], mode: str) -> np.ndarray:
    return np.array(
        ImageOps.fit(read_picture(source, None, value_range).convert(mode), (side, side))
    )


_shrunk_file = lru_cache(_CACHED_IMAGES)(_shrunk)


def small_view(
    path: str, side: int, crop: int, training: bool, value_range: tuple[float, ...]
) -> Tensor:
    """(3, crop, crop) out of the image at ``side``: at random in training, or else its middle."""
    spare = max(side - crop, 0)
    top, left = (random.randint(0, spare) if training else spare // 2 for _ in range(2))
    pixels = small_image(path, crop + spare, value_range)[top : top + crop, left : left + crop]
    return torch.from_numpy(pixels.transpose(2, 0, 1))


def grey_view(picture: np.ndarray, side: int) -> Tensor:
    """(3, side, side) from a whole grey picture."""
    if len(picture) != side:
        picture = np.asarray(
            Image.fromarray(picture).resize((side, side), Image.Resampling.BILINEAR)
        )
    return torch.from_numpy(picture[None].repeat(3, axis=0))
