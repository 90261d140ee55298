"""Runs a trained model on new files, and draws what it finds."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from detectron2.data import DatasetCatalog

from ..data.dataset import Dataset
from ..data.findings import Findings
from ..data.media import files_with
from ..data.records import Record
from ..data.sources import read_dataset
from ..data.synthetic.stream import SHAPESET
from ..engine.distributed import World
from ..engine.inference import predict_dataset
from ..engine.results_folder import describe_file
from ..errors import InputError, capped
from ..files import require_folder
from ..tasks import Task, task_of
from ..weights.read import Weights
from .datasets import check_files
from .prediction_folder import PredictionFolder, is_output
from .predictor import Predictor
from .request import Request
from .trained_weights import TrainedWeights

logger = logging.getLogger(__name__)

_LIST_SUFFIXES = (".json", ".csv", ".tsv", ".txt", ".gz")


def predict(request: Request, inputs: Sequence[str], out: Path, threshold: float) -> list[tuple[str, str]]:
    """Writes the predictions and a picture of each file. Returns the files that failed, with reasons."""
    trained = TrainedWeights.open(request)
    task, weights, classes = task_of(trained.settings.cfg), trained.weights, trained.classes_for(None)
    dataset = _gather(inputs, task, request.root or "", out)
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
    for record, prediction in zip(dataset.records, predictions, strict=True):
        picture, summary = task.draw_prediction(dataset, record, prediction, threshold)
        picture.save(folder.picture_of(record))
        logger.info(f"{record['name']}: {summary}")
    logger.info(f"Wrote {folder.predictions} and {len(predictions)} pictures.")
    return dataset.skipped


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


def _gather(inputs: Sequence[str], task: Task, root: str, out: Path) -> Dataset:
    """Files and folders of files, or one dataset, whose image ids then carry over to the results."""
    wanted, suffixes = task.files_name, task.suffixes
    if any(
        name == SHAPESET or name in DatasetCatalog or name.lower().endswith(_LIST_SUFFIXES) for name in inputs
    ):
        if len(inputs) > 1:
            raise InputError("Give one dataset, or any number of files and folders, but not both.")
        dataset = read_dataset(inputs[0], root)
        dataset.findings.require_sound()
        dataset.findings.notes.clear()  # They are about annotations, which are not used here.
        dataset = task.accept_unlabelled(dataset)
        records = dataset.records
    else:
        paths = [path for name in inputs for path in _expand(Path(name).expanduser(), suffixes, wanted, out)]
        records = [Record(file_name=str(path.absolute()), name=str(path)) for path in dict.fromkeys(paths)]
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
