"""Writes folders in the formats of labelling tools, and reads them back."""

import json
from pathlib import Path

from PIL import Image

from gn_plugins.data.sources import read_dataset

PICTURE = object()


def write(folder, files):
    for number, (name, content) in enumerate(files.items()):
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if content is PICTURE:
            Image.new("RGB", (100, 50), (9 * number, 0, 0)).save(
                path, "PNG" if name.endswith("png") else "JPEG"
            )
        else:
            path.write_bytes(
                (content if isinstance(content, str) else json.dumps(content))
                .replace("\n", "\r\n")
                .encode("utf-8-sig")
            )
    return folder


def objects(dataset):
    return [
        (
            record["file_name"].rpartition("/")[2],
            dataset.classes[item["category_id"]],
            [round(v, 3) for v in item["bbox"]],
            "segmentation" in item,
        )
        for record in dataset.records
        for item in record["annotations"]
    ]


def voc(*items, name="old name.jpg"):
    box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>".format
    found = "".join(
        f"<object><name>{label}</name>{extra}{box(*corners)}</object>"
        for label, corners, extra in items
    )
    return (
        f"<annotation><filename>{name}</filename><size><width>0</width></size>{found}</annotation>"
    )


def shape(label, kind, *points, **more):
    return {"label": label, "shape_type": kind, "points": points} | more


def region(attributes, **form):
    return {"shape_attributes": form, "region_attributes": attributes}


def coco(name, box=(10, 5, 20, 10), categories=({"id": 1, "name": "no"},)):
    item = {"id": 1, "image_id": 1, "category_id": 1, "bbox": box}
    return {
        "images": [{"id": 1, "file_name": name, "width": 100, "height": 50}],
        "annotations": [item],
        "categories": categories,
    }


LINE = "{} 0.2 0.2 0.2 0.2\n".format
CLASSES = ["bolt", "nut"]
# The suffix of each format's files, and the file for one box of a class.
FORMATS = {
    "voc": (".xml", lambda name, label: voc((CLASSES[label], (11, 6, 30, 15), ""), name=name)),
    "labelme": (
        ".json",
        lambda name, label: {
            "shapes": [shape(CLASSES[label], "rectangle", [10, 5], [30, 15])],
            "imagePath": name,
        },
    ),
    "yolo": (".txt", lambda name, label: LINE(label)),
}
NAMES = {"classes.txt": "bolt\nnut\n"}


def read(path, root=""):
    dataset = read_dataset(str(path), str(root))
    dataset.findings.require_sound()
    dataset.require_all_used()
    assert not dataset.skipped
    return dataset


def stems(path, root=""):
    return [Path(record["file_name"]).stem for record in read(path, root).records]


def labelled(form, *names, images="", labels=""):
    suffix, content = FORMATS[form]
    files = dict(NAMES) if form == "yolo" else {}
    for name in names:
        files[f"{images}{name}.jpg"] = PICTURE
        files[f"{labels}{name}{suffix}"] = content(f"{name.rpartition('/')[2]}.jpg", 0)
    return files


def pictures(*names):
    return dict.fromkeys(names, PICTURE)
