"""Checks and cleans one COCO annotation: its box, mask and area."""

import math
from typing import Any

import numpy as np
from detectron2.structures import BoxMode
from pycocotools import mask as mask_utils

from ...findings import Findings
from ...records import Annotation, Json
from .cvat import cvat_attributes

Corners = tuple[float, float, float, float]

# Labelling tools round, and differ on whether the last pixel counts.
_SLACK_PIXELS = 3.0
_SLACK_SHARE = 0.02
_ROUNDING = 0.02  # COCO's own boxes have two decimals.
_LEAST_OVERLAP = 0.4
_BOX_FORM = "bbox must be [x, y, width, height] in pixels"
OUTSIDE = f"boxes lie outside their image; {_BOX_FORM}"


class Unusable(Exception):
    """Carries the cause, then the detail for this record."""


def clean_object(
    raw: Json, label: int, size: tuple[int, int], findings: Findings, where: str
) -> Annotation:
    """The annotation in detectron2's format. Raises Unusable where it cannot be trusted."""
    crowd = _is_crowd(raw)
    mask, extent = clean_mask(raw.get("segmentation"), size)
    if raw.get("bbox") or extent is None:
        box = clean_box(raw.get("bbox"))
    else:
        box = [extent[0], extent[1], extent[2] - extent[0], extent[3] - extent[1]]
    excess = max(-box[0], -box[1], box[0] + box[2] - size[1], box[1] + box[3] - size[0])
    if extent is not None and not crowd and (cause := _disagreement(box, extent)):
        findings.doubt(
            cause, f"{where}: bbox {box}, mask within {[round(side) for side in extent]}"
        )
    elif excess > max(_SLACK_PIXELS, _SLACK_SHARE * max(size)):
        findings.doubt(OUTSIDE, f"{where}: {box} in {size[1]}x{size[0]}")
    elif excess > _ROUNDING:
        findings.note("boxes a little outside their image: clipped", where)
    if mask is None and as_number(cvat_attributes(raw).get("rotation") or 0) % 180:
        findings.doubt(
            "CVAT's rotated boxes, whose bbox is not where the object is; draw them upright", where
        )
    if excess > _ROUNDING:
        box = _clipped(box, size)
    if not box[2] or not box[3]:
        findings.note("boxes without area: left out of training", where)

    area = as_number(raw.get("area"))
    if not 0 < area < math.inf:
        area = box[2] * box[3] if mask is None else float(mask_utils.area(as_rle(mask, size)))
    item: Annotation = {
        "bbox": box,
        "bbox_mode": BoxMode.XYWH_ABS,
        "category_id": label,
        "iscrowd": crowd,
        "area": area,
    }
    if mask is not None:
        item["segmentation"] = mask
    return item


def add_keypoints(raw: Any, item: Annotation, count: int, findings: Findings, where: str) -> None:
    points = [as_number(value) for value in raw] if isinstance(raw, list) else []
    if len(points) == 3 * count and math.isfinite(sum(points)):
        item["keypoints"] = points
    else:  # No error, since a model of boxes does not read them.
        findings.note(
            f"objects whose keypoints are not {count} times x, y and visibility: taken as unlabelled",
            where,
        )


def as_number(value: Any) -> float:
    """Some exporters save numbers as text. NaN stands for anything that is neither."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def clean_box(raw: Any) -> list[float]:
    try:
        x, y, width, height = map(float, raw if isinstance(raw, list | tuple) else None)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        raise Unusable(_BOX_FORM, f"{raw!r:.60}") from None
    if not math.isfinite(x + y + width + height) or width < 0 or height < 0:
        raise Unusable(f"{_BOX_FORM}, finite and with no negative size", f"{raw}")
    return [x, y, width, height]


def clean_mask(raw: Any, size: tuple[int, int]) -> tuple[Any, Corners | None]:
    """Polygons or compressed RLE, with the mask's extent; (None, None) where there is no mask."""
    if not raw:
        return None, None
    try:
        return _clean_rle(raw, size) if isinstance(raw, dict) else _clean_polygons(raw, size)
    except (TypeError, ValueError, KeyError, OverflowError):
        raise Unusable(
            "segmentation must be polygons [[x, y, x, y, ...]] or RLE", f"{raw!r:.60}"
        ) from None


def as_rle(mask: Any, size: tuple[int, int]) -> Json:
    return mask if isinstance(mask, dict) else mask_utils.merge(mask_utils.frPyObjects(mask, *size))


def _is_crowd(raw: Json) -> int:
    if raw.get("iscrowd") not in (None, 0, 1, "0", "1"):
        raise Unusable("iscrowd must be 0 or 1", repr(raw["iscrowd"]))
    return int(raw.get("iscrowd") or 0)


def _clean_polygons(raw: Any, size: tuple[int, int]) -> tuple[Any, Corners | None]:
    polygons = []
    left = top = math.inf
    right = bottom = -math.inf
    for polygon in raw if isinstance(raw[0], list | tuple | np.ndarray) else [raw]:
        if len(polygon) and isinstance(polygon[0], str):
            polygon = [float(value) for value in polygon]
        if len(polygon) % 2 or not math.isfinite(sum(polygon)):
            raise ValueError
        if len(polygon) >= 6:
            polygons.append(
                polygon if type(polygon) is list else [float(value) for value in polygon]
            )
            xs, ys = sorted(polygon[::2]), sorted(polygon[1::2])
            left, top, right, bottom = (
                min(left, xs[0]),
                min(top, ys[0]),
                max(right, xs[-1]),
                max(bottom, ys[-1]),
            )
    if not polygons:
        return None, None
    height, width = size
    # pycocotools takes time and memory by a polygon's length, on or off the image.
    if left < -width or top < -height or right > 2 * width or bottom > 2 * height:
        raise Unusable(
            "polygons lie far outside the image", f"x {left} to {right}, y {top} to {bottom}"
        )
    return polygons, (max(left, 0), max(top, 0), min(right, width), min(bottom, height))


def _clean_rle(raw: Json, size: tuple[int, int]) -> tuple[Any, Corners | None]:
    if tuple(raw["size"]) != size:
        raise Unusable(
            "an RLE's size must be its image's [height, width]", f"{raw['size']} for {list(size)}"
        )
    counts = raw["counts"]
    runs = counts if isinstance(counts, list) else _run_lengths(counts)
    if sum(runs) != size[0] * size[1] or min(runs) < 0:
        raise Unusable(
            "an RLE's counts must add up to its image's pixels", f"{sum(runs)} for {list(size)}"
        )
    rle = mask_utils.frPyObjects({"size": list(size), "counts": runs}, *size)
    x, y, width, height = mask_utils.toBbox(rle).tolist()
    return (rle, (x, y, x + width, y + height)) if width else (None, None)


def _run_lengths(packed: str | bytes) -> list[int]:
    """Unpacks COCO's RLE string, which pycocotools trusts: a damaged one hangs or corrupts it."""
    codes = (
        np.frombuffer(packed.encode() if isinstance(packed, str) else packed, np.uint8).astype(
            np.int64
        )
        - 48
    )
    ends = np.flatnonzero(codes & 0x20 == 0)
    if not len(ends) or ends[-1] != len(codes) - 1 or codes.min() < 0 or codes.max() > 63:
        raise ValueError
    # Five bits a character, low bits first; the last character's top bit is the sign.
    lengths = np.diff(ends, prepend=-1)
    starts = ends - lengths + 1
    runs = np.add.reduceat(
        (codes & 0x1F) << 5 * (np.arange(len(codes)) - np.repeat(starts, lengths)), starts
    )
    runs -= (codes[ends] & 0x10) << (5 * lengths - 4)
    # From the fourth on, each is stored as its difference from the one two before.
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs.tolist()


def _disagreement(box: list[float], extent: Corners) -> str:
    """How a box plainly differs from its mask's extent, if it does."""
    x, y, width, height = box
    corners = (x, y, x + width, y + height)
    if _close(corners, extent):
        return ""
    if _close((x, y, width, height), extent) and max(x, y) > 2 * _SLACK_PIXELS:
        return f"boxes are corners [x1, y1, x2, y2], but {_BOX_FORM}"
    widened = [
        [left, top, right - left + _SLACK_PIXELS, bottom - top + _SLACK_PIXELS]
        for left, top, right, bottom in (corners, extent)
    ]
    overlap = mask_utils.iou(widened[:1], widened[1:], [0])[0, 0]
    return f"boxes disagree with their masks; {_BOX_FORM}" if overlap < _LEAST_OVERLAP else ""


def _close(a: Corners, b: Corners) -> bool:
    return (
        max(abs(a[0] - b[0]), abs(a[1] - b[1]), abs(a[2] - b[2]), abs(a[3] - b[3])) <= _SLACK_PIXELS
    )


def _clipped(box: list[float], size: tuple[int, int]) -> list[float]:
    x, y, width, height = box
    left, top = min(max(x, 0), size[1]), min(max(y, 0), size[0])
    return [
        left,
        top,
        max(min(x + width, size[1]) - left, 0),
        max(min(y + height, size[0]) - top, 0),
    ]
