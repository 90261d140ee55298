"""A few pictures from a results file, drawn only on the images that it was made from."""

from collections import Counter
from collections.abc import Sequence
from typing import cast

import numpy as np
from PIL import Image, ImageOps

from ...data.dataset import Dataset
from ...data.formats.coco.reader import id_key
from ...data.records import Annotation, Json
from ...errors import InputError, capped
from ..fonts import keyed
from .pictures import draw_objects, worth_drawing
from .scores import Detections, coco_scores

_EXAMPLES = 6
_THRESHOLD = 0.5
_SIDE = 640
_MOST_TO_RESCORE = 20_000


def draw_examples(
    dataset: Dataset, entries: Sequence[Json], box_ap: float | None
) -> list[tuple[str, str, Image.Image]]:
    """The name, a caption and the picture of images spread evenly over the dataset."""
    detections = _by_image(dataset, entries)
    # Two splits often use the same ids and names, but never give the same score.
    if detections is None or (len(entries) <= _MOST_TO_RESCORE and not _gives(box_ap, dataset, detections)):
        raise InputError(
            f"The predictions were not scored against {dataset.source}: name their data with --val."
        )
    examples = []
    for index in np.unique(np.linspace(0, len(detections) - 1, _EXAMPLES).round().astype(int)):
        record, found = dataset.records[index], worth_drawing(detections[index], _THRESHOLD)
        picture = ImageOps.contain(draw_objects(record, found, dataset.classes), (_SIDE, _SIDE))
        caption = (
            f"Found with a score of {_THRESHOLD:.0%} or more: {_counted(found, dataset)}. "
            f"Annotated: {_counted(record['annotations'], dataset)}."
        )
        examples.append((record["name"], caption, picture))
    return examples


def _by_image(dataset: Dataset, entries: Sequence[Json]) -> list[Detections] | None:
    """None if an entry is of an image that the dataset lacks."""
    places = {(id_key(r["image_id"]), r["name"]): index for index, r in enumerate(dataset.records)}
    labels = {name: label for label, name in enumerate(dataset.classes)}
    detections: list[Detections] = [[] for _ in dataset.records]
    for entry in entries:
        place = places.get((id_key(entry["image_id"]), entry["file_name"]))
        if place is None or entry["category_name"] not in labels:
            return None
        detections[place].append(cast(Annotation, entry | {"category_id": labels[entry["category_name"]]}))
    return detections or None


def _gives(box_ap: float | None, dataset: Dataset, detections: list[Detections]) -> bool:
    return abs((coco_scores(dataset, detections, ["bbox"])["bbox"]["AP"] or 0) - (box_ap or 0)) < 1e-3


def _counted(objects: Sequence[Annotation], dataset: Dataset) -> str:
    names = keyed(dataset.classes)
    counts = Counter(names[item["category_id"]] for item in objects)
    return capped([f"{name} ({count})" for name, count in sorted(counts.items())], 8) or "nothing"
