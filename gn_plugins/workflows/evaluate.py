"""Scores a trained model, or a file of predictions."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from detectron2.config import CfgNode
from torch import nn

from ..data.dataset import Dataset
from ..data.sources import collector_paused, read_dataset
from ..engine.distributed import Comm
from ..engine.inference import (
    Evaluation,
    Evaluator,
    build_test_loader,
    run_evaluator,
    write_results,
)
from ..engine.results_folder import (
    RESULTS,
    Provenance,
    describe_data,
    describe_file,
    folder_below,
    holds_other_results,
    provenances_of,
    require_room,
    saved_results,
)
from ..engine.run_folder import RunFolder
from ..errors import InputError
from ..extensions import import_parts
from ..files import require_folder, write_json
from ..tasks import Results, task_for, task_of
from .inputs import (
    check_files,
    read_validation_set,
    validation_names,
)
from .predictor import Predictor, TrainedModel
from .request import Request
from .upgrade import files_seen_by

logger = logging.getLogger(__name__)


@dataclass
class _Plan:
    cfg: CfgNode
    model: nn.Module
    datasets: list[Dataset]
    origins: list[Provenance]
    out: Path


def evaluate(request: Request, comm: Comm) -> list[Evaluation]:
    """Scores a model on each validation set, and writes the results. Every process calls this."""
    import_parts(request.imports)
    plan = comm.run_on_main(lambda: _prepare(request))
    model = plan.model.to(comm.device(plan.cfg.MODEL.DEVICE))
    evaluations = []
    for dataset in plan.datasets:
        loader = build_test_loader(plan.cfg, dataset, comm)
        evaluator = Evaluator(plan.cfg, dataset, comm)
        evaluations.append(run_evaluator(plan.cfg, model, loader, evaluator))
    if comm.is_main_process:
        for evaluation, earlier in zip(evaluations, saved_results(plan.out), strict=False):
            if "median" in earlier:  # Only training can give it.
                evaluation.results["median"] = earlier["median"]
        write_results(plan.cfg, evaluations, plan.origins, plan.out)
    if not any(dataset.is_scored for dataset in plan.datasets):
        path = plan.out / evaluations[0].task.evaluator.predictions_file
        logger.info(f"The data has no annotations to score against. Wrote {path} to submit.")
    else:
        logger.info(f"Wrote {plan.out / RESULTS}")
    return evaluations


@collector_paused()
def evaluate_predictions(predictions: Path, val: str, root: str, out: Path | None) -> Evaluation:
    """Scores a COCO results file against the annotations ``val``. No image is needed."""
    dataset = read_dataset(val, root, for_validation=True)
    dataset.require_all_used()
    dataset.findings.require_sound()
    task = task_for(dataset)
    task.data.require_labels(dataset)
    results = task.evaluator.score_file(dataset, predictions)
    origin = {
        "data": describe_data(dataset, decoded=False),
        "predictions": describe_file(predictions),
    }
    results |= cast(Results, origin)
    if out is not None:
        require_room(out, [origin], [predictions, dataset.source])
        write_json(out / RESULTS, results, indent=2)
    return Evaluation(task, results, [])


def _prepare(request: Request) -> _Plan:
    trained = TrainedModel.open(request)
    names = validation_names(trained.settings.cfg)
    if not names:
        raise InputError("There is no data to evaluate on: give --val DATA.")
    settings = trained.settings.changed({"DATASETS.TEST": names})
    cfg = settings.cfg
    files = files_seen_by(trained)

    classes = trained.class_names
    if not classes:
        classes = trained.classes_for(read_validation_set(request, settings, names[0], None))
    datasets = [
        read_validation_set(request, settings, name, classes, files.held_out) for name in names
    ]
    predictor = Predictor(settings, trained.weights, classes, datasets)
    for dataset in datasets:
        check_files(task_of(cfg), dataset, cfg.DATALOADER.SKIP_BAD)
    files.mark(datasets)

    origins = provenances_of(datasets, trained.weights.path)
    out = _destination(request, RunFolder(cfg.OUTPUT_DIR), trained.weights.path, origins)
    require_room(out, origins, names)
    require_folder(out)
    return _Plan(predictor.cfg, predictor.model, datasets, origins, out)


def _destination(
    request: Request, home: RunFolder, weights: Path, origins: list[Provenance]
) -> Path:
    """Without --out, scores that are not the folder's own go into a folder below it."""
    if request.out is not None:
        return home.path
    is_final_model = home.final.exists() and home.final.samefile(weights)
    has_other_weights = home.config.exists() and not is_final_model
    has_other_settings = request.options and (home.path / RESULTS).exists()
    if has_other_weights or has_other_settings or holds_other_results(home.path, origins):
        return folder_below(home.path, origins, request.options)
    return home.path
