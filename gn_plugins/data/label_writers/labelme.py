"""labelme: a JSON file of shapes beside each image. An object's polygons share a group id."""

import json
from pathlib import Path

from ..dataset import Dataset
from ..outlines import outlines
from .marks import MODEL_LABELLED


def write_labelme(dataset: Dataset, folder: Path) -> None:
    for record in dataset.records:
        shapes, size = [], (record["height"], record["width"])
        for number, item in enumerate(record["annotations"], 1):
            x, y, width, height = item["bbox"]
            parts = outlines(item["segmentation"], size) if "segmentation" in item else []
            shapes += [
                {
                    "label": dataset.classes[item["category_id"]],
                    "points": points,
                    "group_id": number if len(parts) > 1 else None,
                    "description": f"{MODEL_LABELLED}; score {item['score']:.2f}",
                    "shape_type": "polygon" if parts else "rectangle",
                    "flags": {},
                }
                for points in [part.tolist() for part in parts]
                or [[[x, y], [x + width, y + height]]]
            ]
        image = {
            "imagePath": record["name"],
            "imageData": None,
            "imageHeight": size[0],
            "imageWidth": size[1],
        }
        content = {"version": "5.0.0", "flags": {"model-labelled": True}, "shapes": shapes, **image}
        (folder / record["name"]).with_suffix(".json").write_text(json.dumps(content, indent=1))
