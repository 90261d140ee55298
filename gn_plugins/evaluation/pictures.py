"""Pictures of detections, of clips and of whole datasets."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from detectron2.utils.visualizer import GenericMask, Visualizer
from matplotlib import colormaps, rc_context
from PIL import Image, ImageDraw, ImageFont, ImageOps
from pycocotools import mask as mask_utils
from torch.nn import functional as F

from ..data.coco_objects import as_rle
from ..data.dataset import Dataset, Record
from ..data.image import read_resized
from ..data.video import read_clips
from ..errors import InputError
from ..files import require_folder
from .fonts import drawable, lettering

_LONG_SIDES = (640, 1600)
_STRIP_FRAMES, _STRIP_SIDE = 6, 160
_CAPTION_HEIGHT = 28
_SHEET_FILES = 16
_SAME_BOX = 0.7


def worth_drawing(detections: Sequence[Record], threshold: float) -> list[Record]:
    """Those that reach the threshold. Of several classes for one box the best, as labels would overprint."""
    kept: list[Record] = []
    for item in sorted(detections, key=lambda item: -item["score"]):
        overlaps = mask_utils.iou([item["bbox"]], [other["bbox"] for other in kept], [0] * len(kept))
        if item["score"] >= threshold and np.max(overlaps, initial=0) < _SAME_BOX:
            kept.append(item)
    return kept


def draw_objects(record: Record, objects: Sequence[Record], classes: Sequence[str]) -> Image.Image:
    """The record's image at a readable size, with boxes, masks, class names and any scores."""
    annotated = (record["height"], record["width"]) if "height" in record else None
    image, size = read_resized(record["file_name"], annotated, (), _readable_size)
    names = lettering(tuple(classes))
    with rc_context({"font.sans-serif": [names.family]}):
        return _overlaid(image, size, objects, names.shown)


def _readable_size(height: int, width: int) -> tuple[int, int]:
    scale = float(np.clip(max(height, width), *_LONG_SIDES)) / max(height, width)
    return max(round(height * scale), 1), max(round(width * scale), 1)


def _overlaid(
    image: Image.Image, size: tuple[int, int], objects: Sequence[Record], classes: Sequence[str]
) -> Image.Image:
    shown, scale = image.size, max(image.size) / max(size)
    canvas = Visualizer(np.asarray(image))
    canvas._default_font_size = max(max(shown) // 45, 12)
    for has_mask in (False, True):
        items = [item for item in objects if ("segmentation" in item) == has_mask]
        if not items:
            continue
        boxes = np.array([item["bbox"] for item in items]) * scale
        boxes[:, 2:] += boxes[:, :2]
        canvas.overlay_instances(
            boxes=boxes,
            masks=[_outlines(item, size, shown) for item in items] if has_mask else None,
            labels=[_label(item, classes) for item in items],
            assigned_colors=[colormaps["tab10"](item["category_id"] % 10)[:3] for item in items],
            alpha=0.35,
        )
    return Image.fromarray(canvas.output.get_image())


def draw_strip(path: str, frames: int = _STRIP_FRAMES) -> Image.Image:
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


def contact_sheet(pictures: Sequence[Image.Image], captions: Sequence[str], columns: int = 4) -> Image.Image:
    columns = min(columns, len(pictures))
    fitted = [ImageOps.contain(picture, (480, 480)) for picture in pictures]
    cell = (max(picture.width for picture in fitted), max(picture.height for picture in fitted))
    pitch = (cell[0] + 4, cell[1] + _CAPTION_HEIGHT + 4)
    sheet = Image.new("RGB", (columns * pitch[0], math.ceil(len(fitted) / columns) * pitch[1]), "white")
    for index, (picture, caption) in enumerate(zip(fitted, captions, strict=True)):
        tile = Image.new("RGB", cell, "white")
        tile.paste(picture)
        sheet.paste(with_caption(tile, caption), (index % columns * pitch[0], index // columns * pitch[1]))
    return sheet


def _outlines(item: Record, size: tuple[int, int], shown: tuple[int, int]) -> list[np.ndarray]:
    """Polygons, since the Visualizer would keep a whole array for each mask."""
    pixels = mask_utils.decode(as_rle(item["segmentation"], size))
    pixels *= 255
    columns = Image.fromarray(pixels.T).resize(shown[::-1], Image.Resampling.BILINEAR)
    return GenericMask(np.asarray(columns).T > 127, shown[1], shown[0]).polygons


def _label(item: Record, classes: Sequence[str]) -> str:
    name = classes[item["category_id"]].replace("$", r"\$")  # matplotlib would read it as mathematics.
    return f"{name} {item['score']:.0%}" if "score" in item else name


def write_contact_sheet(dataset: Dataset, out: Path) -> Path:
    """Files from all over the dataset, with their annotations. ``out`` is a picture's path or a folder."""
    path = out if out.suffix.lower() in (".png", ".jpg", ".jpeg") else out / "contact_sheet.png"
    if path.exists() and any(path.samefile(record["file_name"]) for record in dataset.records):
        raise InputError(f"{path} is one of the dataset's own images. Choose another --out.")
    chosen = np.unique(np.linspace(0, len(dataset.records) - 1, _SHEET_FILES).round().astype(int))
    records = [dataset.records[index] for index in chosen]
    names = lettering(tuple(dataset.classes)).shown
    captions = [
        f"{names[record['label']]}: {record['name']}" if "label" in record else record["name"]
        for record in records
    ]
    require_folder(path.parent)
    contact_sheet([_annotated(dataset, record) for record in records], captions).save(path)
    return path


def _annotated(dataset: Dataset, record: Record) -> Image.Image:
    if dataset.kind == "video":
        return draw_strip(record["file_name"], frames=3)
    return draw_objects(record, record.get("annotations", []), dataset.classes)
