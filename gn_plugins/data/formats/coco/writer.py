"""Writes a dataset's objects as a COCO file."""

from pathlib import Path

from ....files import write_json
from ...dataset import Dataset
from ...records import Json


def write_coco(dataset: Dataset, path: Path, description: str = "") -> None:
    """As they were read and cleaned, with each ``file_name`` absolute."""
    points = {"keypoints": dataset.keypoints} if dataset.keypoints else {}
    categories = [
        {"id": number, "name": name, **points}
        for number, name in zip(dataset.category_ids, dataset.classes, strict=True)
    ]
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
            entry: Json = {key: value for key, value in item.items() if key != "bbox_mode"}
            if isinstance(mask := item.get("segmentation"), dict):
                entry["segmentation"] = {
                    "size": list(mask["size"]),
                    "counts": mask["counts"].decode(),
                }
            ids = {
                "image_id": record["image_id"],
                "category_id": dataset.category_ids[item["category_id"]],
            }
            annotations.append(entry | ids | {"id": len(annotations) + 1})
    info = {"description": description} if description else {}
    write_json(
        path, {"info": info, "images": images, "annotations": annotations, "categories": categories}
    )
