"""Scores a trained model, or a file of predictions."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from detectron2.config import CfgNode
from torch import nn

from ..config import Settings
from ..data.dataset import Dataset
from ..data.digests import content_digests
from ..data.sources import other_splits, read_dataset
from ..data.synthetic.stream import SHAPESET
from ..engine.distributed import World
from ..engine.inference import Evaluation, evaluate_model, write_results
from ..engine.results_folder import (
    RESULTS,
    Origin,
    describe_data,
    describe_file,
    folder_below,
    holds_other_results,
    require_room,
    saved_results,
)
from ..engine.run_folder import RunFolder
from ..errors import InputError
from ..extensions import import_parts
from ..files import require_folder, write_json
from ..tasks import Results, task_for, task_of
from ..tasks.detection.results import read_results
from ..tasks.detection.scores import coco_scores
from .datasets import check_files, join, open_dataset, open_run_data, open_validation, trainable
from .predictor import Predictor
from .request import Request
from .trained_weights import TrainedWeights
from .training_files import TrainingFiles

logger = logging.getLogger(__name__)


@dataclass
class _Plan:
    cfg: CfgNode
    model: nn.Module
    datasets: list[Dataset]
    origins: list[Origin]
    out: Path


def evaluate(request: Request, world: World) -> list[Evaluation]:
    import_parts(request.imports)
    plan = world.from_main(lambda: _prepare(request))
    model = plan.model.to(world.device(plan.cfg.MODEL.DEVICE))
    evaluations = evaluate_model(plan.cfg, model, plan.datasets, world)
    if world.is_main:
        for evaluation, earlier in zip(evaluations, saved_results(plan.out), strict=False):
            if "median" in earlier:  # Only training can give it.
                evaluation.results["median"] = earlier["median"]
        write_results(plan.cfg, evaluations, plan.origins, plan.out)
    logger.info(f"Wrote {plan.out / RESULTS}")
    return evaluations


def evaluate_predictions(predictions: Path, val: str, root: str, out: Path | None) -> Evaluation:
    """Scores a COCO results file. The images themselves are not needed."""
    dataset = read_dataset(next(iter(other_splits(val, root).values()), val), root)
    if dataset.kind != "coco":
        raise InputError(f"--predictions scores detections, so {val} must have annotated objects.")
    dataset.findings.require_sound()
    task = task_for(dataset)
    task.require_labels(dataset)
    detections = read_results(predictions, dataset)
    origin = {
        "data": describe_data(dataset, decoded=False),
        "predictions": describe_file(predictions),
    }
    if out is not None:
        require_room(out, [origin], [predictions, dataset.source])
    results = coco_scores(dataset, *detections) | cast(Results, origin)
    if out is not None:
        write_json(out / RESULTS, results, indent=2)
    return Evaluation(task, results, [])


def _prepare(request: Request) -> _Plan:
    trained = TrainedWeights.open(request)
    cfg = trained.settings.cfg
    if not cfg.DATASETS.TEST:
        raise InputError("There is no data to evaluate on: give --val DATA.")
    classes = trained.class_names or trained.classes_for(
        open_dataset(cfg, cfg.DATASETS.TEST[0], None)
    )
    files = TrainingFiles.of(trained.weights.files) or _files_of_earlier_run(trained)
    held_out = files.held_out if files else None
    datasets = [open_validation(cfg, source, classes, held_out) for source in cfg.DATASETS.TEST]
    predictor = Predictor(trained.settings, trained.weights, classes, datasets)
    for dataset in datasets:
        check_files(task_of(cfg), dataset, cfg.DATALOADER.SKIP_BAD)
    if files is not None:
        files.mark_seen(datasets)
    weights = describe_file(trained.weights.path)
    origins = [{"data": describe_data(dataset), "weights": weights} for dataset in datasets]
    out = _destination(request, RunFolder(cfg.OUTPUT_DIR), trained.weights.path, origins)
    require_room(out, origins, cfg.DATASETS.TEST)
    require_folder(out)
    return _Plan(predictor.cfg, predictor.model, datasets, origins, out)


def _destination(request: Request, home: RunFolder, weights: Path, origins: list[Origin]) -> Path:
    """Without --out, scores that are not the folder's own go into a folder below it."""
    if request.out is not None:
        return home.path
    other_weights = home.config.exists() and not (
        home.final.exists() and home.final.samefile(weights)
    )
    other_settings = request.options and (home.path / RESULTS).exists()
    if other_weights or other_settings or holds_other_results(home.path, origins):
        return folder_below(home.path, origins, request.options)
    return home.path


def _files_of_earlier_run(trained: TrainedWeights) -> TrainingFiles | None:
    """Up to 0.2.0 a checkpoint had only a fingerprint, so its files are known while its data is unchanged."""
    state = trained.weights.state
    if state is None or "data" not in state or SHAPESET in state["settings"]["DATASETS.TRAIN"]:
        return None
    keys = (
        "DATASETS.TRAIN",
        "DATASETS.ROOT",
        "DATASETS.HOLD_OUT",
        "DATALOADER.FILTER_EMPTY_ANNOTATIONS",
    )
    then = {key: state["settings"][key] for key in keys if key in state["settings"]}
    cfg = trained.settings.changed(
        then | {"DATASETS.TEST": (), "MODEL.CLASS_NAMES": trained.weights.class_names}
    ).cfg
    with suppress(InputError):
        data = open_run_data(Settings(cfg))
        train = trainable(cfg, join(data.training))
        if train.fingerprint() == state["data"]:
            return TrainingFiles(held_out=data.held_out, contents=content_digests(train.records))
    if cfg.DATASETS.HOLD_OUT and set(cfg.DATASETS.TRAIN) & set(trained.settings["DATASETS.TEST"]):
        raise InputError(
            "The training data has changed, and this run is too old to know which files it held out. "
            "Give other data with --val."
        )
    logger.info(
        "The run's training data has moved or changed, so files that it has seen are not counted."
    )
    return None
