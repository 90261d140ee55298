"""A dataset that is registered with detectron2. It gets the same checks as a file."""

import itertools
from pathlib import Path

from detectron2.data import DatasetCatalog, Metadata, MetadataCatalog
from detectron2.structures import BoxMode

from ...errors import InputError
from ...files import Json, read_json
from ..dataset import Dataset
from .coco.reader import parse_coco
from .label_images import with_label_images
from .panoptic import parse_panoptic
from .source import Source, register_format


@register_format(lambda source: source.name in DatasetCatalog)
def read_registered(source: Source) -> Dataset:
    name = source.name
    metadata = MetadataCatalog.get(name)
    root = source.root or Path(metadata.get("image_root") or "")
    try:
        if metadata.get("panoptic_json"):
            file = Source(str(metadata.panoptic_json), root, source.classes)
            return parse_panoptic(read_json(file.path), file, Path(metadata.panoptic_root))
        has_files = metadata.get("json_file") and metadata.get("image_root")
        if metadata.get("evaluator_type") == "coco" and has_files:
            file = Source(str(metadata.json_file), root, source.classes)
            return parse_coco(read_json(file.path), file)
        records = DatasetCatalog.get(name)
    except FileNotFoundError as error:
        raise InputError(
            f"The dataset {name} needs {error.filename}, which does not exist. Set "
            "DETECTRON2_DATASETS to the folder that holds it, or give your own data with --train "
            "or --val."
        ) from None
    except (ImportError, AssertionError) as error:
        raise InputError(f"detectron2 cannot load the dataset {name}: {error}") from None
    if records and "annotations" not in records[0] and "sem_seg_file_name" in records[0]:
        pairs = [
            (Path(r["file_name"]).absolute(), Path(r["sem_seg_file_name"]).absolute())
            for r in records
        ]
        return with_label_images(source, pairs, metadata.get("stuff_classes") or [""])
    source.root = source.root or Path()
    return parse_coco(_as_coco(name, metadata, records), source)


def _as_coco(name: str, metadata: Metadata, records: list[Json]) -> Json:
    if not metadata.get("thing_classes"):
        raise InputError(f"The dataset {name} needs thing_classes in its metadata.")
    contiguous_ids = metadata.get("thing_dataset_id_to_contiguous_id", {})
    ids = {index: number for number, index in contiguous_ids.items()}
    keypoint_names = list(metadata.get("keypoint_names", ()))
    categories = [
        {"id": ids.get(index, index), "name": thing, "keypoints": keypoint_names}
        for index, thing in enumerate(metadata.thing_classes)
    ]
    images = []
    annotations = []
    for position, record in enumerate(records):
        image_id = record.get("image_id", position)
        image = {key: record.get(key) for key in ("file_name", "height", "width")}
        images.append(dict(image, id=image_id))
        for item in record.get("annotations", ()):
            entry = dict(item, image_id=image_id)
            box = list(map(float, item["bbox"]))
            entry["bbox"] = BoxMode.convert(box, item["bbox_mode"], BoxMode.XYWH_ABS)
            entry["category_id"] = ids.get(item["category_id"], item["category_id"])
            # detectron2 has added half a pixel to each x and y.
            shifts = itertools.cycle((0.5, 0.5, 0.0))
            entry["keypoints"] = [value - next(shifts) for value in item.get("keypoints", ())]
            annotations.append(entry)
    return {"images": images, "annotations": annotations, "categories": categories}
