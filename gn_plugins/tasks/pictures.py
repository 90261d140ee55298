"""What the tasks share in showing their results: pictures, captions and tables."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch.nn import functional as F

from ..data.image import read_resized
from ..data.records import Record
from ..data.video.clips import read_clips
from .base import Table
from .fonts import drawable
from .results import Results, scores_in

_LONG_SIDES = (640, 1600)
_STRIP_SIDE = 160
_CAPTION_HEIGHT = 28
MOST_CLASSES_SHOWN = 20


def readable_picture(record: Record) -> tuple[Image.Image, tuple[int, int]]:
    """The record's image at a size to draw on, and its own height and width."""
    annotated = (record["height"], record["width"]) if "height" in record else None
    return read_resized(record["file_name"], annotated, (), _readable_size)


def _readable_size(height: int, width: int) -> tuple[int, int]:
    scale = float(np.clip(max(height, width), *_LONG_SIDES)) / max(height, width)
    return max(round(height * scale), 1), max(round(width * scale), 1)


def draw_strip(path: str, frames: int) -> Image.Image:
    """Frames from the start of a video to its end, side by side."""
    clips = read_clips(path, 1, 1, frames, short_side=_STRIP_SIDE)
    framed = F.pad(clips[:, :, 0], (0, 4), value=255)
    return Image.fromarray(np.hstack(list(framed.permute(0, 2, 3, 1).numpy())))


def with_caption(picture: Image.Image, caption: str) -> Image.Image:
    page = Image.new("RGB", (picture.width, picture.height + _CAPTION_HEIGHT), "white")
    page.paste(picture, (0, _CAPTION_HEIGHT))
    font, text = drawable(" ".join(caption.split()))
    ImageDraw.Draw(page).text((6, 5), text, "black", ImageFont.truetype(font, 16))
    return page


def contact_sheet(
    pictures: Sequence[Image.Image], captions: Sequence[str], columns: int = 4
) -> Image.Image:
    columns = min(columns, len(pictures))
    fitted = [ImageOps.contain(picture, (480, 480)) for picture in pictures]
    cell = (max(picture.width for picture in fitted), max(picture.height for picture in fitted))
    pitch = (cell[0] + 4, cell[1] + _CAPTION_HEIGHT + 4)
    sheet = Image.new(
        "RGB", (columns * pitch[0], math.ceil(len(fitted) / columns) * pitch[1]), "white"
    )
    for index, (picture, caption) in enumerate(zip(fitted, captions, strict=True)):
        tile = Image.new("RGB", cell, "white")
        tile.paste(picture)
        sheet.paste(
            with_caption(tile, caption), (index % columns * pitch[0], index // columns * pitch[1])
        )
    return sheet


def score_tables(results: Results, titles: dict[str, str], measure: str) -> list[Table]:
    """For the kinds in ``titles``, whose scores for each class are named like AP-cat."""
    kinds = {title: scores_in(results, kind) for kind, title in titles.items() if kind in results}
    first, mark = next(iter(kinds.values())), f"{measure}-"
    names, classes = (
        [name for name in first if name.startswith(mark) == own] for own in (False, True)
    )
    overall = Table(
        ["", *names], [[title, *map(scores.get, names)] for title, scores in kinds.items()]
    )
    rows = [
        [name.removeprefix(mark), *(scores[name] for scores in kinds.values())] for name in classes
    ]
    return [overall] + [Table(["class", *(f"{title} {measure}" for title in kinds)], rows)] * (
        len(rows) <= MOST_CLASSES_SHOWN
    )
