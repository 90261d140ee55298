"""LVIS: COCO's format, in which each image is labelled for only some of the classes."""

from urllib.parse import urlsplit

from ..dataset import Dataset
from .coco.reader import id_key, parse_coco
from .source import Source, register_format


def _recognises(source: Source) -> bool:
    images = source.json.get("images") if isinstance(source.json, dict) else None
    return (
        isinstance(images, list)
        and bool(images)
        and all(isinstance(i, dict) and "neg_category_ids" in i for i in images)
    )


@register_format(_recognises)
def read_lvis(source: Source) -> Dataset:
    """An image's address only names its local file, such as train2017/1.jpg. Nothing is downloaded."""
    images = {id_key(image.get("id")): image for image in source.json["images"]}
    for image in images.values():
        if "coco_url" in image:
            image["file_name"] = "/".join(urlsplit(str(image["coco_url"])).path.split("/")[-2:])
    beside = source.path.parent.parent / "coco"
    dataset = parse_coco(
        source.json,
        source.path,
        source.root or (beside if beside.is_dir() else None),
        source.classes,
    )
    labels = {id_key(number): label for label, number in enumerate(dataset.category_ids)}
    for record in dataset.records:
        image = images[id_key(record["image_id"])]
        absent, partly = (
            [labels[key] for key in map(id_key, image.get(name) or ()) if key in labels]
            for name in ("neg_category_ids", "not_exhaustive_category_ids")
        )
        record["verified"] = [*absent, *(item["category_id"] for item in record["annotations"])]
        record["partly_labelled"] = partly
    return dataset
