"""Runs a trained model on new files, and draws what it finds."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog
from PIL import Image, ImageOps
from torch import nn

from ..config.load import COMMAND_LINE
from ..data.dataset import Dataset, Record
from ..data.findings import Findings
from ..data.image import read_picture
from ..data.list_media import IMAGE_SUFFIXES, VIDEO_SUFFIXES, files_with
from ..data.shapeset_stream import SHAPESET
from ..data.sources import read_dataset
from ..errors import InputError, capped
from ..evaluation.classification import top_classes
from ..evaluation.coco_scores import COCO_LIMIT
from ..evaluation.fonts import keyed, lettering
from ..evaluation.pictures import draw_objects, draw_strip, with_caption, worth_drawing
from ..files import require_folder
from .array_data import fitted_to, require_same_input
from .data_settings import DETECTIONS, follow_crowding, raise_limits, warn_of_other_values
from .datasets import check_files
from .distributed import World
from .inference import predict_dataset
from .prediction_folder import PredictionFolder, is_output
from .request import Request
from .results_folder import describe_file
from .tasks import Task, task_of
from .trained import Trained

logger = logging.getLogger(__name__)

# An image is taken again with higher limits if even its last detection scores this much.
_SURE = 0.5
_MOST_DETECTIONS = 6400
_LIST_SUFFIXES = (".json", ".csv", ".tsv", ".txt", ".gz")


def predict(request: Request, inputs: Sequence[str], out: Path, threshold: float) -> list[tuple[str, str]]:
    """Writes the predictions and a picture of each file. Returns the files that failed, with reasons."""
    trained = Trained.open(request)
    cfg, task = trained.cfg, task_of(trained.cfg)
    classes = trained.class_names or _unnamed_classes(trained)
    dataset = _gather(inputs, task, request.root or "", out)
    require_same_input(cfg, dataset)
    check_files(dataset, request.skip_bad)
    _label_with(dataset, classes, trained.weights.category_ids)
    dataset.kind = task.kind
    warn_of_other_values(cfg, dataset)
    follow_crowding(cfg, trained.explicit, [], [dataset])
    folder = PredictionFolder(out, task.predictions_file, describe_file(trained.weights.path), dataset)
    model = trained.build(classes)
    require_folder(out)

    dataset, predictions = _predict_all(trained, model, dataset)
    folder.write(task.entries(dataset, predictions))
    if dataset.in_memory:  # Rows by the thousand, and no files to draw.
        logger.info(f"Wrote {folder.predictions}.")
        return dataset.skipped
    for record, prediction in zip(dataset.records, predictions, strict=True):
        picture, summary = _depict(dataset, record, prediction, threshold)
        picture.save(folder.picture_of(record))
        logger.info(f"{record['name']}: {summary}")
    logger.info(f"Wrote {folder.predictions} and {len(predictions)} pictures.")
    return dataset.skipped


def _predict_all(trained: Trained, model: nn.Module, dataset: Dataset) -> tuple[Dataset, list[Any]]:
    cfg, world = trained.cfg, World()
    dataset, predictions = predict_dataset(cfg, model.to(world.device(cfg.MODEL.DEVICE)), dataset, world)
    limit = cfg.TEST.DETECTIONS_PER_IMAGE
    full = [
        index
        for index, found in enumerate(predictions if dataset.kind == "coco" else ())
        if sum(item["score"] >= _SURE for item in found) >= limit
    ]
    if not full:
        return dataset, predictions
    names = capped([dataset.records[index]["name"] for index in full])
    if limit >= _MOST_DETECTIONS or trained.explicit.get(DETECTIONS) == COMMAND_LINE:
        logger.warning(f"{DETECTIONS} is {limit}, and these may have more objects than that: {names}")
        return dataset, predictions
    changes = raise_limits(cfg, trained.explicit, 4 * max(limit, COCO_LIMIT))
    logger.info(f"Taking {names} again with {', '.join(changes)}.")
    crowded = replace(dataset, records=[dataset.records[index] for index in full])
    _, again = _predict_all(trained, trained.build(dataset.classes), crowded)
    for index, found in zip(full, again, strict=True):
        predictions[index] = found
    return dataset, predictions


def _unnamed_classes(trained: Trained) -> list[str]:
    """Weights from elsewhere have no names, but their config's registered dataset may."""
    numbered = trained.classes_for(None)
    for name in trained.cfg.DATASETS.TRAIN:
        names = MetadataCatalog.get(name).get("thing_classes", []) if name in DatasetCatalog else []
        if len(names) == len(numbered):
            return list(names)
    return numbered


def _gather(inputs: Sequence[str], task: Task, root: str, out: Path) -> Dataset:
    """Files and folders of files, or one dataset, whose image ids then carry over to the results."""
    wanted, suffixes = ("videos", VIDEO_SUFFIXES) if task.kind == "video" else ("images", IMAGE_SUFFIXES)
    if any(
        name == SHAPESET or name in DatasetCatalog or name.lower().endswith(_LIST_SUFFIXES) for name in inputs
    ):
        if len(inputs) > 1:
            raise InputError("Give one dataset, or any number of files and folders, but not both.")
        dataset = fitted_to(task, read_dataset(inputs[0], root))
        dataset.findings.require_sound()
        dataset.findings.notes.clear()  # They are about annotations, which are not used here.
        unfit = dataset.in_memory and dataset.kind != task.kind
        if unfit or (dataset.kind == "video") != (task.kind == "video"):
            raise InputError(f"The model is {task.model_name}, but {inputs[0]} lists no {wanted}.")
        records = dataset.records
    else:
        paths = [path for name in inputs for path in _expand(Path(name).expanduser(), suffixes, wanted, out)]
        records = [{"file_name": str(path.absolute()), "name": str(path)} for path in dict.fromkeys(paths)]
        dataset = Dataset(f"The {wanted}", "files", records, [], Findings(f"The {wanted}"))
    for record in records:
        record.pop("label", None)
    return dataset


def _expand(path: Path, suffixes: Any, wanted: str, out: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"There is no file or folder {path}.")
    if not path.is_dir():
        return [path]
    found, others = files_with(suffixes, path)
    if out.resolve().is_relative_to(path.resolve()):  # What an earlier call wrote is no input.
        found, others = ([file for file in files if not is_output(file, out)] for files in (found, others))
    if not found:
        raise InputError(f"There are no {wanted} in {path}{f', only {capped(others)}' if others else ''}.")
    if others:
        logger.warning(
            f"Leaving out {len(others)} files that are not {wanted} by their extension: {capped(others)}"
        )
    return found


def _label_with(dataset: Dataset, classes: list[str], trained_ids: Sequence[Any]) -> None:
    """Results use the input's own category ids where it is a COCO file, or else the training data's."""
    ids = dict(zip(dataset.classes, dataset.category_ids, strict=False))
    if any(name in ids for name in classes):
        # A class that the input lacks gets an id that none of its own has.
        spare = 1 + max((number for number in ids.values() if isinstance(number, int)), default=0)
        dataset.category_ids = [ids.get(name, spare + label) for label, name in enumerate(classes)]
    else:
        known = trained_ids and None not in trained_ids
        dataset.category_ids = list(trained_ids if known else range(1, len(classes) + 1))
    dataset.classes = classes


def _depict(dataset: Dataset, record: Record, prediction: Any, threshold: float) -> tuple[Image.Image, str]:
    path, names = record["file_name"], keyed(dataset.classes)
    if dataset.kind == "coco":
        objects = worth_drawing(prediction, threshold)
        counts = Counter(names[item["category_id"]] for item in objects)
        summary = ", ".join(f"{count} {name}" for name, count in counts.most_common())
        picture = draw_objects(record, objects, dataset.classes)
        return picture, summary or f"nothing scores {threshold:g} or more"
    summary, caption = (
        ", ".join(f"{top['class']} {top['score']:.0%}" for top in top_classes(prediction, own))
        for own in (names, lettering(tuple(dataset.classes)).shown)
    )
    if dataset.kind == "video":
        return with_caption(draw_strip(path), caption), summary
    return with_caption(ImageOps.contain(read_picture(path), (640, 640)), caption), summary
