"""Runs a trained model on new files, and draws what it finds."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

from ..data.dataset import Dataset
from ..data.image import read_picture
from ..data.label_writers import write_labels
from ..data.media import VIDEO_SUFFIXES, map_in_threads, suffix_of
from ..data.records import Record
from ..engine.inference import inferring, predict_dataset
from ..engine.results_folder import describe_data, describe_file
from ..errors import InputError, UnreadableFile, capped
from ..files import require_folder
from ..tasks import Task, task_of
from ..tasks.base import Prediction
from ..weights.contents import Weights
from .inputs import check_files
from .prediction_folder import PredictionFolder
from .predictor import Predictor, TrainedModel
from .request import Request
from .unlabelled import read_unlabelled

logger = logging.getLogger(__name__)

_LIMIT = "TEST.DETECTIONS_PER_IMAGE"


def predict(
    request: Request,
    inputs: Sequence[str],
    out: Path,
    threshold: float | None,
    labels: str | None = None,
    timeline: bool = False,
    pictures: bool = True,
) -> list[tuple[str, str]]:
    """Writes the predictions, a picture of each file, and an annotated copy of each video.

    Args:
        request: Names the model.
        inputs: Files and folders, or one dataset.
        out: The folder to write or to add to.
        threshold: The lowest score to draw. By default it is the one with the best F1.
        labels: The format in which to write the objects as annotations too.
        timeline: Whether to annotate even a short video, or those of a dataset.
        pictures: Whether to draw each file's prediction.

    Returns:
        The name of each file that failed, and the reason.
    """
    trained = TrainedModel.open(request)
    weights = trained.weights
    task = task_of(trained.settings.cfg)
    classes = trained.classes_for(None)

    video_suffixes = VIDEO_SUFFIXES if task.video.endings else frozenset()
    dataset = read_unlabelled(inputs, task, request.root or "", video_suffixes, out)
    is_dataset = dataset.kind != "files"
    videos = [r for r in dataset.records if suffix_of(r["file_name"]) in video_suffixes]
    only_annotated = video_suffixes - task.data.suffixes
    dataset.records = [
        r for r in dataset.records if suffix_of(r["file_name"]) not in only_annotated
    ]
    if timeline and not videos:
        raise InputError("--timeline needs a video file, and a model that takes videos.")
    labels_folder = out / f"{labels}_labels"
    if labels is not None:
        _require_images_to_label(task, dataset)
    has_files = bool(dataset.records or dataset.skipped)
    if has_files:
        check_files(task, dataset, request.skip_bad, labelled=dataset.kind == task.data.kind)
    dataset = replace(
        dataset,
        kind=task.data.kind,
        classes=classes,
        category_ids=_category_ids(dataset, classes, weights),
        keypoints=[],
        things=[],
    )

    origin = describe_file(weights.path)
    pictures &= not dataset.in_memory  # Rows by the thousand, and no files to draw.
    folder = PredictionFolder(out, task.evaluator.predictions_file, origin, dataset, pictures)
    if labels is not None:
        options = [*request.options, f"--threshold {threshold}"]
        folder.claim_labels(labels_folder, {"data": describe_data(dataset), "options": options})
    predictor = Predictor(trained.settings, weights, classes, [dataset]).on_device()
    require_folder(out)
    task.inference.warn_of_inputs(predictor.cfg, [*dataset.records, *videos])
    if threshold is None:
        threshold = _best_threshold(trained)

    if has_files:
        dataset, predictions = _predict_all(predictor, weights, dataset)
        folder.write(task.evaluator.entries(dataset, predictions))
        if labels is not None and labels_folder.exists():
            logger.info(f"Kept {labels_folder} as it is, since this command has written it before.")
        elif labels is not None:
            labelled = _as_labelled(predictor, weights, dataset, predictions, threshold)
            write_labels(labelled, labels, labels_folder)
            logger.info(
                f"Wrote {labels_folder}, with copies of the images. "
                "Check these labels before you train on them."
            )
        if pictures:
            _draw(task, dataset, predictions, threshold, folder)
        else:
            logger.info(f"Wrote {folder.predictions}.")

    failed = dict(dataset.skipped)
    videos = [video for video in videos if video["name"] not in failed]
    if is_dataset and not timeline:  # A dataset's videos each show one action.
        videos = []
    elif not timeline:
        cfg = predictor.cfg
        videos = [v for v in videos if task.video.annotates_by_default(cfg, v["file_name"])]
    threshold_keys = task.inference.threshold_keys(predictor.cfg)
    if videos and threshold_keys:  # Or the model would make masks that are not drawn.
        settings = trained.settings.changed(dict.fromkeys(threshold_keys, threshold))
        predictor = Predictor(settings, weights, classes).on_device()
    return dataset.skipped + _annotate_videos(predictor, videos, out, threshold)


def _require_images_to_label(task: Task, dataset: Dataset) -> None:
    task.evaluator.as_labels([], 0)  # Refuses a model that finds no objects.
    if not dataset.records:
        raise InputError(
            "--labels writes annotations of images, and there are none among the inputs."
        )


def _category_ids(dataset: Dataset, classes: list[str], weights: Weights) -> list[int | str]:
    """Returns the input's own ids if it is a COCO file, or else those of the training data."""
    ids = dict(zip(dataset.classes, dataset.category_ids, strict=False))
    if any(name in ids for name in classes):
        # A class that the input lacks gets an id that none of its own has.
        spare = 1 + max((number for number in ids.values() if isinstance(number, int)), default=0)
        return [ids.get(name, spare + label) for label, name in enumerate(classes)]
    if weights.category_ids and None not in weights.category_ids:
        return list(weights.category_ids)
    return list(range(1, len(classes) + 1))


def _best_threshold(trained: TrainedModel) -> float:
    threshold = trained.best_threshold()
    if threshold is None:
        return 0.5
    logger.info(
        f"Drawing the detections that score {threshold:g} or more, "
        "which had the best F1 in validation."
    )
    return threshold


def _predict_all(
    predictor: Predictor, weights: Weights, dataset: Dataset
) -> tuple[Dataset, list[Prediction]]:
    """Like ``predict_dataset``, but takes files that reach the limit on detections again."""
    cfg = predictor.cfg
    inference = task_of(cfg).inference
    dataset, predictions = predict_dataset(cfg, predictor.model, dataset)
    truncated = inference.find_truncated(cfg, predictions)
    if not truncated:
        return dataset, predictions
    _, crowded = dataset.parted(set(truncated))
    names = capped([record["name"] for record in crowded.records])
    raised = predictor.settings.adopt(inference.higher_limits(cfg))
    limit = raised[_LIMIT]
    if limit == predictor.settings[_LIMIT]:
        logger.warning(f"{_LIMIT} is {limit}, and these may have more objects than that: {names}")
        return dataset, predictions
    logger.info(f"Predicting {names} again with {_LIMIT} {limit}.")
    predictor = Predictor(raised, weights, dataset.classes).on_device()
    _, again = _predict_all(predictor, weights, crowded)
    for index, prediction in zip(truncated, again, strict=True):
        predictions[index] = prediction
    return dataset, predictions


def _as_labelled(
    predictor: Predictor,
    weights: Weights,
    dataset: Dataset,
    predictions: list[Prediction],
    threshold: float,
) -> Dataset:
    """Returns the dataset with its predictions as annotations of the upright images.

    An image that the dataset records by its size before the EXIF rotation is predicted again.
    """
    evaluator = task_of(predictor.cfg).evaluator
    records = []
    for record, prediction in zip(dataset.records, predictions, strict=True):
        width, height = read_picture(record["file_name"]).size
        upright = record | {"width": width, "height": height}
        if record.get("width", width) != width:
            _, (prediction,) = _predict_all(predictor, weights, replace(dataset, records=[upright]))
        records.append(upright | {"annotations": evaluator.as_labels(prediction, threshold)})
    return replace(dataset, records=records)


def _draw(
    task: Task,
    dataset: Dataset,
    predictions: list[Prediction],
    threshold: float,
    folder: PredictionFolder,
) -> None:
    def draw(pair: tuple[Record, Prediction]) -> str:
        picture, summary = task.visualizer.draw_prediction(dataset, *pair, threshold)
        picture.save(folder.picture_of(pair[0]), compress_level=1)  # The default is 4x as slow.
        return f"{pair[0]['name']}: {summary}"

    pairs = list(zip(dataset.records, predictions, strict=True))
    for line in list(map_in_threads(draw, pairs, "Drawing")):  # Or each would redraw the bar.
        logger.info(line)
    noun = "picture" if len(predictions) == 1 else "pictures"
    logger.info(f"Wrote {folder.predictions} and {len(predictions)} {noun}.")


def _annotate_videos(
    predictor: Predictor, videos: Sequence[Record], out: Path, threshold: float
) -> list[tuple[str, str]]:
    """Returns the name of each video that failed, and the reason."""
    cfg = predictor.cfg
    annotator = task_of(cfg).video
    failed = []
    for video in videos:
        path = video["file_name"]
        outputs = _unused_paths(out, Path(path).stem, annotator.endings)
        try:
            with inferring(cfg, predictor.model):
                summary = annotator.annotate(cfg, predictor.model, path, outputs, threshold)
        except UnreadableFile as error:
            failed.append((video["name"], error.reason))
        else:
            logger.info(f"{video['name']}: {summary}. Wrote {' and '.join(map(str, outputs))}.")
    return failed


def _unused_paths(folder: Path, stem: str, endings: Sequence[str]) -> list[Path]:
    """Numbers the names if need be, so that no earlier output is replaced."""
    numbers = count(2)
    name = stem
    while any((folder / f"{name}{ending}").exists() for ending in endings):
        name = f"{stem}_{next(numbers)}"
    return [folder / f"{name}{ending}" for ending in endings]
