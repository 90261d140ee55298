"""Pascal VOC: an XML file of boxes for each image. Corners count from 1 and include both ends."""

from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from ..dataset import Dataset
from .marks import MODEL_LABELLED


def write_voc(dataset: Dataset, folder: Path) -> None:
    # CVAT finds the images through this list, and takes only classes that the label map names.
    (folder / "ImageSets/Main").mkdir(parents=True)
    stems = "".join(f"{Path(record['name']).stem}\n" for record in dataset.records)
    (folder / "ImageSets/Main/default.txt").write_text(stems, encoding="utf-8")
    label_map = "".join(f"{name}:::\n" for name in dataset.classes)
    (folder / "labelmap.txt").write_text(label_map, encoding="utf-8")
    (folder / "Annotations").mkdir()
    for record in dataset.records:
        image, root = Path(record["name"]), ElementTree.Element("annotation")
        size = {"width": record["width"], "height": record["height"], "depth": 3}
        _add(
            root,
            {
                "folder": image.parent,
                "filename": image.name,
                "source": {"annotation": MODEL_LABELLED},
                "size": size,
            },
        )
        for item in record["annotations"]:
            x, y, width, height = item["bbox"]
            left, top = round(x) + 1, round(y) + 1
            box = {
                "xmin": left,
                "ymin": top,
                "xmax": max(round(x + width), left),
                "ymax": max(round(y + height), top),
            }
            name = dataset.classes[item["category_id"]]
            _add(
                root,
                {
                    "object": {
                        "name": name,
                        "pose": "Unspecified",
                        "truncated": 0,
                        "difficult": 0,
                        "bndbox": box,
                    }
                },
            )
        ElementTree.indent(root)
        ElementTree.ElementTree(root).write(folder / "Annotations" / f"{image.stem}.xml", "utf-8")


def _add(parent: ElementTree.Element, children: dict[str, Any]) -> None:
    for tag, value in children.items():
        child = ElementTree.SubElement(parent, tag)
        if isinstance(value, dict):
            _add(child, value)
        else:
            child.text = str(value)
