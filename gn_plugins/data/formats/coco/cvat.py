"""Tells CVAT's brush masks from its crowds. It exports both with iscrowd 1, and drops its own is_crowd."""

from collections import defaultdict
from typing import Any

import cv2
from pycocotools import mask as mask_utils

from ...findings import Findings
from ...records import Annotation, Json

_STATEMENT, _CHOICES = "cvat_masks", ("objects", "crowds")
_CROWD_ATTRIBUTES = ("crowd", "iscrowd", "is_crowd")
_CROWD_AREA = 1.5  # times that of the largest object of its class
_UNCLEAR = (
    "CVAT marks both crowds and brush masks with iscrowd 1, and these could be either. Say which by adding "
    f'"{_STATEMENT}": "objects" or "{_STATEMENT}": "crowds" to the file\'s "info". '
    'If it has both, give the label a checkbox named "crowd" in CVAT and export again'
)


def cvat_attributes(raw: Json) -> Json:
    attributes = raw.get("attributes")
    return attributes if isinstance(attributes, dict) and "occluded" in attributes else {}


class CvatMasks:
    """Collects a file's objects as they are read, and then settles which of CVAT's are crowds."""

    def __init__(self, info: Any, findings: Findings) -> None:
        self.stated = info.get(_STATEMENT) if isinstance(info, dict) else None
        self.findings = findings
        self.unsettled: list[tuple[Annotation, str]] = []
        self.largest: dict[int, float] = defaultdict(float)
        if self.stated not in (None, *_CHOICES):
            findings.error(f'"{_STATEMENT}" must be "objects" or "crowds"', f"{self.stated!r:.60}")

    def add(self, raw: Json, item: Annotation, where: str) -> None:
        attributes = cvat_attributes(raw)
        if not attributes:
            return
        if said := [attributes[name] for name in _CROWD_ATTRIBUTES if name in attributes]:
            item["iscrowd"] = int(str(said[0]).lower() in ("true", "1", "1.0", "yes"))
        elif item["iscrowd"] and isinstance(item.get("segmentation"), dict):
            self.unsettled.append((item, where))
            return
        if not item["iscrowd"]:
            self.largest[item["category_id"]] = max(self.largest[item["category_id"]], item["area"])

    def settle(self) -> None:
        for item, where in self.unsettled if self.stated != "crowds" else ():
            if self.stated is None and self._may_be_crowd(item):
                self.findings.error(_UNCLEAR, where)
            else:
                item["iscrowd"] = 0
                self.findings.note("CVAT's masks with iscrowd 1: taken as objects", where)

    def _may_be_crowd(self, item: Annotation) -> bool:
        """Nobody labels only the crowds of a class. Beside its objects, a crowd is larger or in pieces."""
        largest = self.largest[item["category_id"]]
        return largest > 0 and (
            item["area"] > _CROWD_AREA * largest or _pieces(item["segmentation"]) > 1
        )


def _pieces(rle: Json) -> int:
    return cv2.connectedComponents(mask_utils.decode(rle).T)[0] - 1
