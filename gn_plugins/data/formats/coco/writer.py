"""Writes a dataset's objects as a COCO file."""

from pathlib import Path

from ....files import Json, write_json
from ...dataset import Dataset


def write_coco(dataset: Dataset, path: Path, description: str) -> None:
    """Writes a dataset's objects as they were read and cleaned.

    Args:
        dataset: Each record's "file_name" is written as it is.
        path: The JSON file.
        description: For the file's "info".
    """
    categories = []
    for number, name in zip(dataset.category_ids, dataset.classes, strict=True):
        categories.append({"id": number, "name": name})
        if dataset.keypoints:
            categories[-1]["keypoints"] = dataset.keypoints
    images: list[Json] = []
    annotations: list[Json] = []
    for record in dataset.records:
        images.append(
            {
                "id": record["image_id"],
                "file_name": record["file_name"],
                "width": record["width"],
                "height": record["height"],
            }
        )
        for item in record["annotations"]:
            entry: Json = dict(item, image_id=record["image_id"], id=len(annotations) + 1)
            entry.pop("bbox_mode", None)
            entry["category_id"] = dataset.category_ids[item["category_id"]]
            mask = item.get("segmentation")
            if isinstance(mask, dict):
                entry["segmentation"] = mask | {"counts": mask["counts"].decode()}
            annotations.append(entry)
    info = {"description": description}
    write_json(
        path, {"info": info, "images": images, "annotations": annotations, "categories": categories}
    )
