"""The errors in a results file, judged only on the images that it was made from."""

from collections import Counter
from collections.abc import Sequence
from typing import cast

from PIL import Image, ImageOps

from ...analysis.report.detections import DetectorErrors
from ...data.dataset import Dataset
from ...data.formats.coco.reader import id_key
from ...data.records import Annotation, Json, Record
from ...errors import InputError, capped
from ..fonts import keyed
from .errors import MEANINGS, answers_in, ap50_after_mending, find_errors
from .pictures import draw_objects, draw_truth, worth_drawing
from .scores import Detections, coco_scores, evaluate_boxes

_EXAMPLES = 6
_THRESHOLD = 0.5
_SIDE = 640


def explain_errors(
    dataset: Dataset, entries: Sequence[Json], box_ap: float | None
) -> DetectorErrors:
    detections = _by_image(dataset, entries)
    # Two splits often use the same ids and names, but never give the same score.
    results = coco_scores(dataset, detections, ["bbox"]) if detections else None
    if not detections or not results or abs((results["bbox"]["AP"] or 0) - (box_ap or 0)) > 1e-3:
        raise InputError(
            f"The predictions were not scored against {dataset.source}: name their data with --val."
        )
    threshold = results.get("best_f1", {}).get("threshold") or _THRESHOLD
    shown = [[item for item in own if item["score"] >= threshold] for own in detections]
    errors, counts = (
        find_errors(dataset, detections),
        Counter(error.kind for error in find_errors(dataset, shown)),
    )
    kinds = {}
    for kind, meaning in MEANINGS.items():
        mended = ap50_after_mending(
            dataset, detections, [error for error in errors if error.kind == kind]
        )
        kinds[kind] = meaning, counts[kind], max(mended - (results["bbox"]["AP50"] or 0), 0.0)
    precision, _ = evaluate_boxes(dataset, detections)
    curves = {
        name: curve
        for name, curve in zip(dataset.classes, precision.T, strict=True)
        if curve[0] >= 0
    }
    answers = [
        answers_in(r["annotations"], own, dataset.classes)
        for r, own in zip(dataset.records, shown, strict=True)
    ]
    worst = sorted(
        range(len(shown)), key=lambda index: -sum(true != said for true, said in answers[index])
    )
    return DetectorErrors(
        threshold,
        curves,
        kinds,
        [
            (*answer, record["name"])
            for record, own in zip(dataset.records, answers, strict=True)
            for answer in own
        ],
        [_example(dataset, dataset.records[index], shown[index]) for index in worst[:_EXAMPLES]],
    )


def _example(dataset: Dataset, record: Record, found: Detections) -> tuple[str, str, Image.Image]:
    picture = draw_objects(record, worth_drawing(found, 0), dataset.classes)
    draw_truth(picture, record, dataset.classes)
    caption = (
        f"Found: {_counted(found, dataset)}. Annotated: {_counted(record['annotations'], dataset)}."
    )
    return record["name"], caption, ImageOps.contain(picture, (_SIDE, _SIDE))


def _by_image(dataset: Dataset, entries: Sequence[Json]) -> list[Detections] | None:
    """None if an entry is of an image that the dataset lacks."""
    places = {(id_key(r["image_id"]), r["name"]): index for index, r in enumerate(dataset.records)}
    labels = {name: label for label, name in enumerate(dataset.classes)}
    detections: list[Detections] = [[] for _ in dataset.records]
    for entry in entries:
        place = places.get((id_key(entry["image_id"]), entry["file_name"]))
        if place is None or entry["category_name"] not in labels:
            return None
        detections[place].append(
            cast(Annotation, entry | {"category_id": labels[entry["category_name"]]})
        )
    return detections or None


def _counted(objects: Sequence[Annotation], dataset: Dataset) -> str:
    names = keyed(dataset.classes)
    counts = Counter(names[item["category_id"]] for item in objects)
    return capped([f"{name} ({count})" for name, count in sorted(counts.items())], 8) or "nothing"
