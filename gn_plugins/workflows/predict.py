"""Runs a trained model on new files, and draws what it finds."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..data.dataset import Dataset
from ..data.image import read_picture
from ..data.label_writers import write_labels
from ..data.media import VIDEO_SUFFIXES, suffix_of
from ..data.records import Record
from ..engine.distributed import World
from ..engine.inference import predict_dataset
from ..engine.results_folder import describe_file
from ..errors import InputError
from ..files import require_folder
from ..tasks import Task, task_of
from ..weights.read import Weights
from .datasets import check_files
from .inputs import gather_inputs
from .prediction_folder import PredictionFolder, labels_folder
from .predictor import Predictor
from .request import Request
from .trained_weights import TrainedWeights
from .watch import watch_videos

logger = logging.getLogger(__name__)


def predict(
    request: Request,
    inputs: Sequence[str],
    out: Path,
    threshold: float | None,
    labels: str | None = None,
    timeline: bool = False,
) -> list[tuple[str, str]]:
    """Writes the predictions and a picture of each file. Returns the files that failed, with reasons."""
    trained = TrainedWeights.open(request)
    task, weights, classes = (
        task_of(trained.settings.cfg),
        trained.weights,
        trained.classes_for(None),
    )
    dataset = gather_inputs(inputs, task, request.root or "", out, videos=bool(task.video_outputs))
    videos = [r for r in dataset.records if task.video_outputs and _is_video(r)]
    if videos and task.suffixes.isdisjoint(VIDEO_SUFFIXES):  # They are taken frame by frame only.
        dataset.records = [record for record in dataset.records if not _is_video(record)]
    if timeline and not videos:
        raise InputError("--timeline needs a video file, and a model that takes videos.")
    if labels is not None:
        _require_room_for_labels(task, dataset, out / labels_folder(labels))
    of_a_dataset = dataset.kind != "files"  # Its videos each show one action.
    has_files = bool(dataset.records or dataset.skipped)
    if has_files:
        check_files(task, dataset, request.skip_bad, labelled=dataset.kind == task.kind)
    _label_with(dataset, classes, weights.category_ids)
    dataset = replace(dataset, kind=task.kind, keypoints=[], things=[])
    folder = PredictionFolder(out, task.predictions_file, describe_file(weights.path), dataset)
    predictor = Predictor(trained.settings, weights, classes, [dataset])
    predictor.model.to(World().device(predictor.cfg.MODEL.DEVICE))
    require_folder(out)
    task.warn_of(predictor.cfg, [*dataset.records, *videos])
    threshold = _best_threshold(trained) if threshold is None else threshold

    if has_files:
        dataset, predictions = _predict_all(predictor, weights, dataset)
        folder.write(task.entries(dataset, predictions))
        if labels is not None:
            upright, found = _as_displayed(predictor, weights, dataset, predictions)
            _write_labels(task, upright, found, threshold, labels, out / labels_folder(labels))
        _draw(task, dataset, predictions, threshold, folder)
    failed = dict(dataset.skipped)
    videos = [
        v
        for v in videos
        if v["name"] not in failed
        and (
            timeline or (not of_a_dataset and task.is_worth_watching(predictor.cfg, v["file_name"]))
        )
    ]
    if keys := videos and task.threshold_keys(
        predictor.cfg
    ):  # Or it would make masks that are not drawn.
        predictor = Predictor(
            trained.settings.changed(dict.fromkeys(keys, threshold)), weights, classes
        )
        predictor.model.to(World().device(predictor.cfg.MODEL.DEVICE))
    return dataset.skipped + watch_videos(predictor, videos, out, threshold)


def _is_video(record: Record) -> bool:
    return suffix_of(record["file_name"]) in VIDEO_SUFFIXES


def _draw(
    task: Task, dataset: Dataset, predictions: list[Any], threshold: float, folder: PredictionFolder
) -> None:
    if dataset.in_memory:  # Rows by the thousand, and no files to draw.
        logger.info(f"Wrote {folder.predictions}.")
        return
    for record, prediction in zip(dataset.records, predictions, strict=True):
        picture, summary = task.draw_prediction(dataset, record, prediction, threshold)
        picture.save(folder.picture_of(record))
        logger.info(f"{record['name']}: {summary}")
    logger.info(
        f"Wrote {folder.predictions} and {len(predictions)} picture{'s' * (len(predictions) != 1)}."
    )


def _require_room_for_labels(task: Task, dataset: Dataset, path: Path) -> None:
    task.as_labels([], 0)  # Refuses a model that finds no objects.
    if not dataset.records:
        raise InputError(
            "--labels writes annotations of images, and there are none among the inputs."
        )
    if path.exists():
        raise InputError(
            f"{path} exists, and its labels may have been corrected since. Choose another --out."
        )


def _as_displayed(
    predictor: Predictor, weights: Weights, dataset: Dataset, predictions: list[Any]
) -> tuple[Dataset, list[Any]]:
    """Returns the records and predictions of the upright images, which labelling tools show.

    An image that the dataset records by its size before the EXIF rotation is predicted again.
    """
    records: list[Record] = []
    found = list(predictions)
    for index, record in enumerate(dataset.records):
        width, height = read_picture(record["file_name"]).size
        records.append({**record, "width": width, "height": height})
        if record.get("width", width) != width:
            _, again = _predict_all(predictor, weights, replace(dataset, records=records[-1:]))
            found[index] = again[0]
    return replace(dataset, records=records), found


def _write_labels(
    task: Task, dataset: Dataset, predictions: list[Any], threshold: float, name: str, path: Path
) -> None:
    records: list[Record] = [
        {**record, "annotations": task.as_labels(prediction, threshold)}
        for record, prediction in zip(dataset.records, predictions, strict=True)
    ]
    write_labels(replace(dataset, records=records), name, path)
    logger.info(
        f"Wrote {path}, with copies of the images. Check these labels before you train on them."
    )


def _best_threshold(trained: TrainedWeights) -> float:
    if (threshold := trained.best_threshold()) is None:
        return 0.5
    logger.info(
        f"Drawing the detections that score {threshold:g} or more, which had the best F1 in validation."
    )
    return threshold


def _predict_all(
    predictor: Predictor, weights: Weights, dataset: Dataset
) -> tuple[Dataset, list[Any]]:
    cfg, world = predictor.cfg, World()
    dataset, predictions = predict_dataset(
        cfg, predictor.model.to(world.device(cfg.MODEL.DEVICE)), dataset, world
    )
    places, changes = task_of(cfg).second_try(predictor.settings, dataset, predictions)
    if places:
        second = Predictor(predictor.settings.changed(changes), weights, dataset.classes)
        _, again = _predict_all(
            second, weights, replace(dataset, records=[dataset.records[i] for i in places])
        )
        for index, prediction in zip(places, again, strict=True):
            predictions[index] = prediction
    return dataset, predictions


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
