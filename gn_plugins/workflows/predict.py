"""Runs a trained model on new files, and draws what it finds."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..data.dataset import Dataset
from ..engine.distributed import World
from ..engine.inference import predict_dataset
from ..engine.results_folder import describe_file, saved_results
from ..files import require_folder
from ..tasks import task_of
from ..weights.read import Weights
from .datasets import check_files
from .inputs import gather_inputs
from .prediction_folder import PredictionFolder
from .predictor import Predictor
from .request import Request
from .trained_weights import TrainedWeights

logger = logging.getLogger(__name__)


def predict(
    request: Request, inputs: Sequence[str], out: Path, threshold: float | None
) -> list[tuple[str, str]]:
    """Writes the predictions and a picture of each file. Returns the files that failed, with reasons."""
    trained = TrainedWeights.open(request)
    task, weights, classes = task_of(trained.settings.cfg), trained.weights, trained.classes_for(None)
    dataset = gather_inputs(inputs, task, request.root or "", out)
    check_files(task, dataset, request.skip_bad, labelled=dataset.kind == task.kind)
    _label_with(dataset, classes, weights.category_ids)
    dataset = replace(dataset, kind=task.kind, keypoints=[], things=[])
    folder = PredictionFolder(out, task.predictions_file, describe_file(weights.path), dataset)
    predictor = Predictor(trained.settings, weights, classes, [dataset])
    require_folder(out)

    dataset, predictions = _predict_all(predictor, weights, dataset)
    folder.write(task.entries(dataset, predictions))
    if dataset.in_memory:  # Rows by the thousand, and no files to draw.
        logger.info(f"Wrote {folder.predictions}.")
        return dataset.skipped
    threshold = _best_threshold(weights.path) if threshold is None else threshold
    for record, prediction in zip(dataset.records, predictions, strict=True):
        picture, summary = task.draw_prediction(dataset, record, prediction, threshold)
        picture.save(folder.picture_of(record))
        logger.info(f"{record['name']}: {summary}")
    logger.info(f"Wrote {folder.predictions} and {len(predictions)} pictures.")
    return dataset.skipped


def _best_threshold(weights: Path) -> float:
    """The one with the best F1, if the run has scored these weights on files that it did not train on."""
    for results in saved_results(weights.parent)[:1]:
        own = results.get("weights", {}).get("digest") == describe_file(weights)["digest"]
        if own and "best_f1" in results and "seen_in_training" not in results:
            threshold = math.floor(1000 * results["best_f1"]["threshold"]) / 1000
            logger.info(f"Drawing what scores {threshold:g} or more, which had the best F1 in validation.")
            return threshold
    return 0.5


def _predict_all(predictor: Predictor, weights: Weights, dataset: Dataset) -> tuple[Dataset, list[Any]]:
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
