"""A dataset as training, evaluation and checking all see it."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .findings import Findings

# Every record has "file_name" (absolute) and "name" (as the user listed it). A labelled file adds
# "label"; a COCO image is in detectron2's format, with "category_id" as an index into the classes.
Record = dict[str, Any]

KIND_NAMES = {"coco": "COCO annotations", "image": "labelled images", "video": "labelled videos"}


@dataclass
class Dataset:
    source: str
    kind: str
    records: list[Record]
    classes: list[str]
    findings: Findings
    # The COCO file's own id of each class; None for a class of the model that the file lacks.
    category_ids: list[Any] = field(default_factory=list)
    # The labels were indexes, so the classes are only their numerals.
    numbered: bool = False
    # (name, reason) of each file that was listed but is not among the records.
    skipped: list[tuple[str, str]] = field(default_factory=list)

    def set_aside(self, reasons: dict[int, str]) -> None:
        """Move the records at these positions to ``skipped``."""
        self.skipped += [(self.records[index]["name"], reason) for index, reason in sorted(reasons.items())]
        self.records = [record for index, record in enumerate(self.records) if index not in reasons]

    def has_masks(self) -> bool:
        return any("segmentation" in item and not item["iscrowd"] for item in self.objects())

    def objects(self) -> list[Record]:
        return [item for record in self.records for item in record.get("annotations", ())]

    def fingerprint(self) -> str:
        """Changes when files, their order or their labels do, but not when the data moves."""
        digest = hashlib.sha256()
        for record in self.records:
            objects = [(item["category_id"], item["bbox"]) for item in record.get("annotations", ())]
            digest.update(json.dumps([Path(record["file_name"]).name, record.get("label"), objects]).encode())
        return digest.hexdigest()
