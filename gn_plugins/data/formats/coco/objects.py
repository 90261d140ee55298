"""Checks and cleans COCO's annotations: their boxes, masks and areas, and CVAT's crowd flags."""

import math
import operator
import os
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import cv2
import hotcoco
import numpy as np
from detectron2.structures import BoxMode
from pycocotools import mask as mask_utils

from ....files import Json
from ...findings import Findings
from ...records import Annotation, Mask

Corners = tuple[float, float, float, float]

# Labelling tools round, and differ on whether the last pixel counts.
_SLACK_PIXELS = 3.0
_SLACK_SHARE = 0.02
_ROUNDING = 0.02  # COCO's own boxes have two decimals.
_LEAST_OVERLAP = 0.4
_BOX_FORM = "bbox must be [x, y, width, height] in pixels"
OUTSIDE = f"boxes lie outside their image; {_BOX_FORM}"

_CROWD_ATTRIBUTES = ("crowd", "iscrowd", "is_crowd")
_CROWD_AREA = 1.5  # times that of the largest object of its class
_UNCLEAR = (
    "CVAT marks both crowds and brush masks with iscrowd 1, and these could be either. Say which "
    'by adding "cvat_masks": "objects" or "cvat_masks": "crowds" to the file\'s "info". '
    'If it has both, give the label a checkbox named "crowd" in CVAT and export again'
)


class Unusable(Exception):
    """An annotation that cannot be trusted. Its arguments are the cause and this one's detail."""


def clean_object(
    raw: Json, label: int, size: tuple[int, int], findings: Findings, where: str
) -> Annotation:
    """Converts a COCO annotation to detectron2's format. Raises ``Unusable``.

    Args:
        raw: The annotation as it was parsed.
        label: The index of its class.
        size: The height and width of its image.
        findings: Receives what was fixed, and what is doubtful.
        where: Names the annotation in a finding.
    """
    if raw.get("iscrowd") not in (None, 0, 1, "0", "1"):
        raise Unusable("iscrowd must be 0 or 1", repr(raw["iscrowd"]))
    crowd = int(raw.get("iscrowd") or 0)
    mask, extent = clean_mask(raw.get("segmentation"), size)
    if raw.get("bbox") or extent is None:
        box = clean_box(raw.get("bbox"))
    else:
        left, top, right, bottom = extent
        box = [left, top, right - left, bottom - top]

    height, width = size
    x, y, box_width, box_height = box
    excess = max(-x, -y, x + box_width - width, y + box_height - height)
    if extent is not None and not crowd and (cause := _disagreement(box, extent)):
        findings.doubt(cause, f"{where}: bbox {box}, mask within {list(map(round, extent))}")
    elif excess > max(_SLACK_PIXELS, _SLACK_SHARE * max(size)):
        findings.doubt(OUTSIDE, f"{where}: {box} in {width}x{height}")
    elif excess > _ROUNDING:
        findings.note("boxes a little outside their image: clipped", where)
    if mask is None and as_number(cvat_attributes(raw).get("rotation") or 0) % 180:
        findings.doubt(
            "CVAT's rotated boxes, whose bbox is not where the object is; draw them upright", where
        )
    if excess > _ROUNDING:
        left = min(max(x, 0), width)
        top = min(max(y, 0), height)
        box_width = max(min(x + box_width, width) - left, 0)
        box_height = max(min(y + box_height, height) - top, 0)
        box = [left, top, box_width, box_height]
    if not box_width or not box_height:
        findings.note("boxes without area: left out of training", where)

    area = as_number(raw.get("area"))
    if not 0 < area < math.inf:
        area = box_width * box_height
        if mask is not None:
            area = float(mask_utils.area(as_rle(mask, size)))
    item = Annotation(
        bbox=box, bbox_mode=BoxMode.XYWH_ABS, category_id=label, iscrowd=crowd, area=area
    )
    if mask is not None:
        item["segmentation"] = mask
    return item


def add_keypoints(raw: Any, item: Annotation, count: int, findings: Findings, where: str) -> None:
    """Gives ``item`` the keypoints ``raw``, if they are ``count`` times x, y and visibility."""
    points = _finite_numbers(raw)
    if len(points) == 3 * count:
        item["keypoints"] = points
    else:  # No error, since a model of boxes does not read them.
        findings.note(
            f"objects whose keypoints are not {count} times x, y and visibility: "
            "taken as unlabelled",
            where,
        )


def as_number(value: Any) -> float:
    """Returns a parsed value as a number, since some exporters save them as text, or else NaN."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _finite_numbers(raw: Any) -> list[float]:
    """Returns a parsed list as numbers, or else an empty one."""
    try:
        numbers = list(map(float, raw)) if isinstance(raw, (list, tuple)) else []
    except (TypeError, ValueError, OverflowError):
        return []
    return numbers if math.isfinite(sum(numbers)) else []


def clean_box(raw: Any) -> list[float]:
    """Returns a parsed "bbox" as x, y, width and height. Raises ``Unusable``."""
    box = _finite_numbers(raw)
    if len(box) != 4 or min(box[2:]) < 0:
        raise Unusable(f"{_BOX_FORM}, finite and with no negative size", f"{raw!r:.60}")
    return box


def clean_mask(raw: Any, size: tuple[int, int]) -> tuple[Mask | None, Corners | None]:
    """Checks a mask before pycocotools sees it. Raises ``Unusable``.

    Args:
        raw: A parsed "segmentation".
        size: The height and width of its image.

    Returns:
        Polygons or compressed RLE, and the mask's extent as x1, y1, x2, y2. Both are None where
        there is no mask.
    """
    if not raw:
        return None, None
    try:
        if isinstance(raw, dict):
            return _clean_rle(raw, size)
        return _clean_polygons(raw, size)
    except (TypeError, ValueError, KeyError, OverflowError):
        raise Unusable(
            "segmentation must be polygons [[x, y, x, y, ...]] or RLE", f"{raw!r:.60}"
        ) from None


def as_rle(mask: Mask, size: tuple[int, int]) -> Json:
    """Returns polygons or RLE as compressed RLE, in an image of ``size`` (height, width)."""
    if isinstance(mask, dict):
        return mask
    return mask_utils.merge(mask_utils.frPyObjects(mask, *size))


def _clean_polygons(raw: Any, size: tuple[int, int]) -> tuple[Mask | None, Corners | None]:
    if not isinstance(raw[0], list | tuple | np.ndarray):
        raw = [raw]
    polygons = []
    xs = []
    ys = []
    for polygon in raw:
        if not isinstance(polygon, list) or (polygon and isinstance(polygon[0], str)):
            polygon = list(map(float, polygon))
        if len(polygon) % 2 or not math.isfinite(sum(polygon)):
            raise ValueError
        if len(polygon) >= 6:
            polygons.append(polygon)
            xs.extend(polygon[::2])
            ys.extend(polygon[1::2])
    if not polygons:
        return None, None
    left, *_, right = sorted(xs)
    top, *_, bottom = sorted(ys)
    height, width = size
    # pycocotools takes time and memory by a polygon's length, on or off the image.
    if left < -width or top < -height or right > 2 * width or bottom > 2 * height:
        raise Unusable(
            "polygons lie far outside the image", f"x {left} to {right}, y {top} to {bottom}"
        )
    return polygons, (max(left, 0), max(top, 0), min(right, width), min(bottom, height))


def _clean_rle(raw: Json, size: tuple[int, int]) -> tuple[Mask | None, Corners | None]:
    if tuple(raw["size"]) != size:
        raise Unusable(
            "an RLE's size must be its image's [height, width]", f"{raw['size']} for {list(size)}"
        )
    counts = raw["counts"]
    if isinstance(counts, list):
        counts = mask_utils.frPyObjects({"size": size, "counts": counts}, *size)["counts"]
    counts = os.fsdecode(counts)
    rle = _parse_rle(counts, *size)
    if rle is None or _parse_rle(counts, math.prod(size) - 1, 1):
        raise Unusable(
            "an RLE's counts must add up to its image's pixels", f"{counts!r:.60} for {list(size)}"
        )
    x, y, width, height = hotcoco.mask.to_bbox(rle).tolist()
    if not width:
        return None, None
    return rle, (x, y, x + width, y + height)


def _parse_rle(counts: str, height: int, width: int) -> Json | None:
    """Returns None for a string that is damaged, or has more pixels than such an image.

    pycocotools trusts the string, so that a damaged one hangs or corrupts it.
    """
    try:
        return hotcoco.mask.rle_from_string(counts, height, width)
    except ValueError:
        return None


def _disagreement(box: list[float], extent: Corners) -> str:
    """How a box plainly differs from its mask's extent, if it does."""
    x, y, width, height = box
    corners = (x, y, x + width, y + height)
    if _is_close(corners, extent):
        return ""
    if _is_close(box, extent) and max(x, y) > 2 * _SLACK_PIXELS:
        return f"boxes are corners [x1, y1, x2, y2], but {_BOX_FORM}"
    widened = [
        [left, top, right - left + _SLACK_PIXELS, bottom - top + _SLACK_PIXELS]
        for left, top, right, bottom in (corners, extent)
    ]
    if mask_utils.iou(widened[:1], widened[1:], [0])[0, 0] < _LEAST_OVERLAP:
        return f"boxes disagree with their masks; {_BOX_FORM}"
    return ""


def _is_close(first: Sequence[float], second: Sequence[float]) -> bool:
    differences = map(operator.sub, first, second)
    return max(map(abs, differences)) <= _SLACK_PIXELS


def cvat_attributes(raw: Json) -> Json:
    """Returns the attributes of an annotation that CVAT exported, and none of any other."""
    match raw:
        case {"attributes": {"occluded": _} as attributes}:
            return attributes
    return {}


def settle_cvat_crowds(
    objects: list[tuple[Json, Annotation, str]], info: Any, findings: Findings
) -> None:
    """Tells CVAT's brush masks from its crowds, since it exports both with iscrowd 1.

    Args:
        objects: The ``cvat_attributes``, the annotation and the place of each that has any.
        info: The file's "info", in which the user may state which they are.
        findings: Receives an error for each mask that could be either.
    """
    stated = info.get("cvat_masks") if isinstance(info, dict) else None
    if stated not in (None, "objects", "crowds"):
        findings.error('"cvat_masks" must be "objects" or "crowds"', f"{stated!r:.60}")
    unsettled = []
    largest: dict[int, float] = defaultdict(float)
    for attributes, item, where in objects:
        flags = [attributes[name] for name in _CROWD_ATTRIBUTES if name in attributes]
        if flags:
            item["iscrowd"] = int(str(flags[0]).lower() in ("true", "1", "1.0", "yes"))
        if not item["iscrowd"]:
            largest[item["category_id"]] = max(largest[item["category_id"]], item["area"])
        elif not flags and stated != "crowds" and isinstance(item.get("segmentation"), dict):
            unsettled.append((item, where))
    for item, where in unsettled:
        if stated is None and _may_be_crowd(item, largest[item["category_id"]]):
            findings.error(_UNCLEAR, where)
        else:
            item["iscrowd"] = 0
            findings.note("CVAT's masks with iscrowd 1: taken as objects", where)


def _may_be_crowd(item: Annotation, largest_object: float) -> bool:
    """Nobody labels only a class's crowds. Beside its objects, a crowd is larger or in pieces."""
    if not largest_object:
        return False
    regions, _ = cv2.connectedComponents(mask_utils.decode(item["segmentation"]).T)
    is_in_pieces = regions > 2  # The background is one.
    return is_in_pieces or item["area"] > _CROWD_AREA * largest_object
