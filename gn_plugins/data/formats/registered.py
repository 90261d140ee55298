"""A dataset that is registered with detectron2. It gets the same checks as a file."""

from pathlib import Path
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode

from ...errors import InputError
from ...files import read_json
from ..dataset import Dataset
from ..records import Json
from .coco.reader import parse_coco
from .label_images import with_label_images
from .panoptic import parse_panoptic
from .source import Source, register_format


@register_format(lambda source: source.name in DatasetCatalog)
def read_registered(source: Source) -> Dataset:
    name, metadata = source.name, MetadataCatalog.get(source.name)
    hint = "Set DETECTRON2_DATASETS to the folder that holds it, or give your own data with --train or --val."
    root = source.root or Path(metadata.get("image_root") or "")
    try:
        if metadata.get("panoptic_json"):
            path = Path(metadata.panoptic_json)
            return parse_panoptic(
                read_json(path), path, Path(metadata.panoptic_root), root, source.classes
            )
        if (
            metadata.get("evaluator_type") == "coco"
            and metadata.get("json_file")
            and metadata.get("image_root")
        ):
            path = Path(metadata.json_file)
            return parse_coco(read_json(path), path, root, source.classes)
        records = DatasetCatalog.get(name)
    except FileNotFoundError as error:
        raise InputError(
            f"The dataset {name} needs {error.filename}, which does not exist. {hint}"
        ) from None
    except (ImportError, AssertionError) as error:
        raise InputError(f"detectron2 cannot load the dataset {name}: {error}") from None
    if records and "annotations" not in records[0] and "sem_seg_file_name" in records[0]:
        pairs = [
            (Path(r["file_name"]).absolute(), Path(r["sem_seg_file_name"]).absolute())
            for r in records
        ]
        return with_label_images(source, pairs, metadata.get("stuff_classes") or [""])
    return parse_coco(
        _as_coco(name, metadata, records), Path(name), source.root or Path(), source.classes
    )


def _as_coco(name: str, metadata: Any, records: list[Json]) -> Json:
    if not metadata.get("thing_classes"):
        raise InputError(f"The dataset {name} needs thing_classes in its metadata.")

    ids = {
        index: number
        for number, index in metadata.get("thing_dataset_id_to_contiguous_id", {}).items()
    }
    categories = [
        {
            "id": ids.get(index, index),
            "name": name,
            "keypoints": list(metadata.get("keypoint_names", ())),
        }
        for index, name in enumerate(metadata.thing_classes)
    ]
    images, annotations = [], []
    for position, record in enumerate(records):
        image_id = record.get("image_id", position)
        images.append(
            {key: record.get(key) for key in ("file_name", "height", "width")} | {"id": image_id}
        )
        for item in record.get("annotations", ()):
            box = BoxMode.convert(
                [float(side) for side in item["bbox"]], item["bbox_mode"], BoxMode.XYWH_ABS
            )
            category = ids.get(item["category_id"], item["category_id"])
            points = [
                value - 0.5 * (place % 3 < 2)
                for place, value in enumerate(item.get("keypoints", ()))
            ]
            annotations.append(
                {
                    **item,
                    "keypoints": points,
                    "image_id": image_id,
                    "bbox": box,
                    "category_id": category,
                }
            )
    return {"images": images, "annotations": annotations, "categories": categories}
