"""Runs a model over a dataset, each file exactly once on any number of processes, and scores it."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.evaluation import inference_context
from torch import nn

from ..config.schedule import recipe_micro_batch
from ..data.dataset import Dataset
from ..data.loaders import InferenceSamples, build_loader
from ..errors import InputError
from ..files import write_json
from ..progress import progress
from .devices import naming_memory_setting
from .distributed import World
from .tasks import task_of


@dataclasses.dataclass
class Evaluation:
    results: dict[str, Any]
    # (name, reason) of each listed file that was not scored.
    failed: list[tuple[str, str]]
    skip_bad: bool = False


def predict_dataset(
    cfg: CfgNode, model: nn.Module, dataset: Dataset, world: World
) -> tuple[Dataset, list[Any]]:
    """The dataset with its unreadable files set aside, and a prediction for each remaining record."""
    task = task_of(cfg)
    # Like shapes meet, so that padding is least.
    ratios = [record.get("width", 1) / record.get("height", 1) for record in dataset.records]
    share = sorted(range(len(ratios)), key=ratios.__getitem__)[world.rank :: world.size]
    size = recipe_micro_batch(cfg) if task.batches_in_testing(model) else 1
    batches = [share[start : start + size] for start in range(0, len(share), size)]
    samples = InferenceSamples(dataset.records, task.mapper(cfg, False))
    workers = min(cfg.DATALOADER.NUM_WORKERS, max(len(batches) - 1, 0))
    loader = build_loader(samples, batches, workers, next(model.parameters()).device)

    predictions, failures = {}, {}
    remedy = "Lower SOLVER.MICRO_BATCH or INPUT.MIN_SIZE_TEST."
    with inference_context(model), torch.no_grad(), naming_memory_setting(remedy):
        for batch in progress(loader, "Predicting", disable=not world.is_main):
            failures.update({sample["index"]: sample["error"] for sample in batch if "error" in sample})
            if readable := [sample for sample in batch if "error" not in sample]:
                outputs = task.predict(cfg, model, readable)
                predictions.update({s["index"]: output for s, output in zip(readable, outputs, strict=True)})
    for theirs, their_failures in world.all_gather((predictions, failures)):
        predictions, failures = predictions | theirs, failures | their_failures

    for index, prediction in predictions.items():
        if isinstance(prediction, np.ndarray) and not np.isfinite(prediction).all():
            raise InputError(f"The model's output is not finite for {dataset.records[index]['name']}.")
    scored = dataclasses.replace(dataset, skipped=list(dataset.skipped))
    scored.set_aside(failures)
    return scored, [predictions[index] for index in sorted(predictions)]


def evaluate_model(
    cfg: CfgNode, model: nn.Module, datasets: list[Dataset], world: World, out: Path | None
) -> list[Evaluation]:
    """Scores each dataset. With ``out``, writes results.json and the predictions behind it."""
    task = task_of(cfg)
    evaluations = []
    for number, dataset in enumerate(datasets, 1):
        scored, predictions = predict_dataset(cfg, model, dataset, world)
        results = task.score(cfg, scored, predictions) if world.is_main else {}
        evaluations.append(Evaluation(world.all_gather(results)[0], scored.skipped, cfg.DATALOADER.SKIP_BAD))
        if out is not None and world.is_main:
            name = task.predictions_file if len(datasets) == 1 else f"{number}_{task.predictions_file}"
            write_json(out / name, task.entries(scored, predictions))
    if out is not None and world.is_main and evaluations:
        write_results(cfg, evaluations, out)
    return evaluations


def write_results(cfg: CfgNode, evaluations: list[Evaluation], out: Path) -> None:
    by_source = {source: e.results for source, e in zip(cfg.DATASETS.TEST, evaluations, strict=True)}
    write_json(out / "results.json", evaluations[0].results if len(evaluations) == 1 else by_source, indent=2)
