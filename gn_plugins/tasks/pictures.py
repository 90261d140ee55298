"""What the tasks share in showing their results: pictures, captions and tables."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageOps
from torchvision.transforms.v2.functional import pil_to_tensor, to_pil_image
from torchvision.utils import make_grid

from ..data.image import read_resized
from ..data.records import Record
from ..data.video.clips import read_clips
from .fonts import lettering, load_font
from .image_mapper import annotated_size
from .recipe import clamp
from .results import Results, Table, scores_in

MOST_CLASSES_SHOWN = 20
_LONG_SIDE_RANGE = (640, 1600)
_STRIP_SIDE = 160
_CAPTION_HEIGHT = 28
_SHEET_COLUMNS = 4
_GAP = 4


def read_for_drawing(record: Record) -> tuple[Image.Image, tuple[int, int]]:
    """Returns the record's image at a size to draw on, and its original height and width."""
    return read_resized(record["file_name"], annotated_size(record), (), _readable_size)


def _readable_size(height: int, width: int) -> tuple[int, int]:
    scale = clamp(max(height, width), *_LONG_SIDE_RANGE) / max(height, width)
    return max(round(height * scale), 1), max(round(width * scale), 1)


def label_size(picture: Image.Image) -> int:
    """Returns the font size for class names on this picture."""
    return max(max(picture.size) // 45, 12)


def draw_label(
    picture: Image.Image, classes: Sequence[str], label: int, xy: tuple[float, float], anchor: str
) -> None:
    """Writes the name of class ``label`` in outlined white, with Pillow's ``anchor`` at ``xy``."""
    names = lettering(tuple(classes))
    font = load_font(names.path, label_size(picture))
    ImageDraw.Draw(picture).text(
        xy, names.shown[label], "white", font, anchor, stroke_width=2, stroke_fill="black"
    )


def draw_strip(path: str, frames: int) -> Image.Image:
    """Returns that many ``frames`` of the video at ``path``, from start to end, side by side."""
    clips = read_clips(path, 1, 1, frames, short_side=_STRIP_SIDE)  # (frames, 3, 1, H, W)
    return to_pil_image(make_grid(clips[:, :, 0], frames, _GAP, pad_value=255))


def with_caption(picture: Image.Image, caption: str, width: int = 0) -> Image.Image:
    """Returns ``picture`` below ``caption``, on a white page that is at least ``width`` wide."""
    margins = (0, _CAPTION_HEIGHT, max(width - picture.width, 0), 0)
    page = ImageOps.expand(picture, margins, "white")
    text = " ".join(caption.split())
    font = load_font(lettering((text,)).path, 16)
    ImageDraw.Draw(page).text((6, 5), text, "black", font)
    return page


def contact_sheet(pictures: Sequence[Image.Image], captions: Sequence[str]) -> Image.Image:
    """Lays pictures out in a grid.

    Args:
        pictures: at least one RGB image. Each is resized to a long side of 480 pixels.
        captions: one for each picture.

    Returns:
        The grid as one image.
    """
    pictures = [ImageOps.contain(picture, (480, 480)) for picture in pictures]
    size = np.max([picture.size for picture in pictures], axis=0).tolist()
    cells = []
    for picture, caption in zip(pictures, captions, strict=True):
        cell = ImageOps.pad(picture, size, color="white", centering=(0, 0))
        cells.append(pil_to_tensor(with_caption(cell, caption)))
    return to_pil_image(make_grid(cells, _SHEET_COLUMNS, _GAP, pad_value=255))


def score_tables(results: Results, titles: dict[str, str], measure: str) -> list[Table]:
    """Arranges scores for printing.

    Args:
        results: the scores.
        titles: the kinds of score to show, each with its title, such as ``{"bbox": "box"}``.
        measure: how the names of the per-class scores begin, such as "AP" for "AP-cat".

    Returns:
        A table of the overall scores, and one by class unless the classes are too many.
    """
    kinds = {title: scores_in(results, kind) for kind, title in titles.items() if kind in results}
    overall = []
    class_rows = []
    for name in next(iter(kinds.values())):
        class_name = name.removeprefix(f"{measure}-")
        if class_name != name:
            class_rows.append([class_name, *(scores[name] for scores in kinds.values())])
        else:
            overall.append(name)
    rows = [[title, *map(scores.get, overall)] for title, scores in kinds.items()]
    tables = [Table(["", *overall], rows)]
    if len(class_rows) <= MOST_CLASSES_SHOWN:
        tables.append(Table(["class", *(f"{title} {measure}" for title in kinds)], class_rows))
    return tables
