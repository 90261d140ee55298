"""COCO's panoptic format: a JSON file, and a folder of its name with PNGs of segment ids."""

from pathlib import Path

from ...errors import InputError
from ...files import Json
from ..dataset import Dataset
from ..records import Segment
from .coco.reader import class_name, id_key, id_order, parse_coco
from .source import Source, register_format


def _recognises(source: Source) -> bool:
    match source.json:
        case {"annotations": [{"segments_info": _}, *_]}:
            return True
    return False


@register_format(_recognises)
def read_panoptic(source: Source) -> Dataset:
    return parse_panoptic(source.json, source, source.path.with_suffix(""))


def parse_panoptic(content: Json, source: Source, masks: Path) -> Dataset:
    """The things come before the stuff among the classes, as in detectron2's models."""
    try:
        categories = sorted(
            content["categories"], key=lambda entry: (not entry["isthing"], id_order(entry["id"]))
        )
        names = {id_key(category["id"]): class_name(category["name"]) for category in categories}
        source.classes = source.classes or list(names.values())
        dataset = parse_coco(content | {"annotations": []}, source, masks)
        by_image = {id_key(entry["image_id"]): entry for entry in content["annotations"]}
        labels = {name: label for label, name in enumerate(dataset.classes)}
        for record in dataset.records:
            annotation = by_image[id_key(record["image_id"])]
            del record["annotations"]
            record["labels_file"] = str(masks / annotation["file_name"])
            record["segments"] = [
                Segment(
                    id=int(entry["id"]),
                    category_id=labels[names[id_key(entry["category_id"])]],
                    iscrowd=int(entry.get("iscrowd") or 0),
                )
                for entry in annotation["segments_info"]
            ]
    except InputError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{source.name} is no valid COCO panoptic file, or has a class that the model lacks: "
            f"{error!r:.100}"
        ) from None
    things = {class_name(category["name"]) for category in categories if category["isthing"]}
    dataset.kind = "segments"
    dataset.things = [name for name in dataset.classes if name in things]
    dataset.findings.notes.clear()  # They are about objects, which this format lists elsewhere.
    return dataset
