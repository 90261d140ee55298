"""COCO's panoptic format: a JSON file, and a folder of its name with each image's PNG of segment ids."""

from pathlib import Path
from typing import Any

from ...errors import InputError
from ..dataset import Dataset
from ..records import Segment
from .coco.reader import class_name, id_key, id_order, parse_coco
from .source import Source, register_format


def _recognises(source: Source) -> bool:
    first = source.json.get("annotations") if isinstance(source.json, dict) else None
    return (
        isinstance(first, list)
        and bool(first)
        and isinstance(first[0], dict)
        and "segments_info" in first[0]
    )


@register_format(_recognises)
def read_panoptic(source: Source) -> Dataset:
    return parse_panoptic(
        source.json, source.path, source.path.with_suffix(""), source.root, source.classes
    )


def parse_panoptic(
    content: Any, path: Path, masks: Path, root: Path | None, classes: Any
) -> Dataset:
    """The things come before the stuff among the classes, as in detectron2's models."""
    try:
        categories = sorted(
            content["categories"], key=lambda own: (not own["isthing"], id_order(own["id"]))
        )
        names = {id_key(category["id"]): class_name(category["name"]) for category in categories}
        dataset = parse_coco(
            content | {"annotations": []}, path, root, classes or [*names.values()], masks
        )
        by_image = {id_key(entry["image_id"]): entry for entry in content["annotations"]}
        labels = {name: label for label, name in enumerate(dataset.classes)}
        for record in dataset.records:
            entry = by_image[id_key(record["image_id"])]
            del record["annotations"]
            record["labels_file"] = str(masks / entry["file_name"])
            record["segments"] = [
                Segment(
                    id=int(own["id"]),
                    category_id=labels[names[id_key(own["category_id"])]],
                    iscrowd=int(own.get("iscrowd") or 0),
                )
                for own in entry["segments_info"]
            ]
    except InputError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is not a valid COCO panoptic file, or has a class that the model lacks: {error!r:.100}"
        ) from None
    things = {class_name(category["name"]) for category in categories if category["isthing"]}
    dataset.kind, dataset.things = "segments", [name for name in dataset.classes if name in things]
    dataset.findings.notes.clear()  # They are about objects, which this format lists elsewhere.
    return dataset
