"""LVIS: COCO's format, in which each image is labelled for only some of the classes."""

from urllib.parse import urlsplit

from ..dataset import Dataset
from .coco.reader import id_key, parse_coco
from .source import Source, register_format


def _recognises(source: Source) -> bool:
    match source.json:
        case {"images": [_, *_] as images}:
            return all(isinstance(image, dict) and "neg_category_ids" in image for image in images)
    return False


@register_format(_recognises)
def read_lvis(source: Source) -> Dataset:
    """An image's URL only names its local file, such as train2017/1.jpg. Nothing is downloaded."""
    images = {id_key(image.get("id")): image for image in source.json["images"]}
    for image in images.values():
        if "coco_url" in image:
            image["file_name"] = "/".join(urlsplit(str(image["coco_url"])).path.split("/")[-2:])
    beside = source.path.parent.parent / "coco"
    if source.root is None and beside.is_dir():
        source.root = beside
    dataset = parse_coco(source.json, source)
    labels = {id_key(number): label for label, number in enumerate(dataset.category_ids)}

    def labels_of(ids: list[int] | None) -> list[int]:
        return [labels[key] for key in map(id_key, ids or ()) if key in labels]

    for record in dataset.records:
        image = images[id_key(record["image_id"])]
        present = [item["category_id"] for item in record["annotations"]]
        record["verified"] = labels_of(image["neg_category_ids"]) + present
        record["partly_labelled"] = labels_of(image.get("not_exhaustive_category_ids"))
    return dataset
