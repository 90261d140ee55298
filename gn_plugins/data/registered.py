"""Presents a dataset registered with detectron2 as a COCO file, so that it gets the same checks."""

from pathlib import Path
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode

from ..errors import InputError
from ..files import read_json


def registered_as_coco(name: str) -> tuple[Any, Path, Path]:
    """The content, a path to name it by, and the folder of the images."""
    metadata = MetadataCatalog.get(name)
    hint = "Set DETECTRON2_DATASETS to the folder that holds it, or give your own data with --train or --val."
    try:
        if (
            metadata.get("evaluator_type") == "coco"
            and metadata.get("json_file")
            and metadata.get("image_root")
        ):
            path = Path(metadata.json_file)
            return read_json(path), path, Path(metadata.image_root)
        records = DatasetCatalog.get(name)
    except FileNotFoundError as error:
        raise InputError(f"The dataset {name} needs {error.filename}, which does not exist. {hint}") from None
    except (ImportError, AssertionError) as error:
        raise InputError(f"detectron2 cannot load the dataset {name}: {error}") from None
    if not metadata.get("thing_classes"):
        raise InputError(f"The dataset {name} needs thing_classes in its metadata.")

    ids = {index: number for number, index in metadata.get("thing_dataset_id_to_contiguous_id", {}).items()}
    categories = [
        {"id": ids.get(index, index), "name": name} for index, name in enumerate(metadata.thing_classes)
    ]
    images, annotations = [], []
    for position, record in enumerate(records):
        image_id = record.get("image_id", position)
        images.append({key: record.get(key) for key in ("file_name", "height", "width")} | {"id": image_id})
        for item in record.get("annotations", ()):
            box = BoxMode.convert([float(side) for side in item["bbox"]], item["bbox_mode"], BoxMode.XYWH_ABS)
            category = ids.get(item["category_id"], item["category_id"])
            annotations.append({**item, "image_id": image_id, "bbox": box, "category_id": category})
    return {"images": images, "annotations": annotations, "categories": categories}, Path(name), Path()
