"""Runs a model over a dataset, each file exactly once on any number of processes, and scores it."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.evaluation import inference_context
from torch import nn

from ..config.schedule import recipe_micro_batch
from ..data.dataset import Dataset, Record
from ..data.loaders import InferenceSamples, build_loader
from ..errors import Diverged
from ..files import write_json
from ..progress import progress
from .devices import naming_memory_setting, set_float32_precision
from .distributed import World
from .results_folder import RESULTS, Origin
from .tasks import task_of


@dataclasses.dataclass
class Evaluation:
    results: dict[str, Any]
    # (name, reason) of each listed file that was not scored.
    failed: list[tuple[str, str]]
    skip_bad: bool = False
    # The predictions as they are written, in the first process.
    entries: Callable[[], list[Record]] = list
    # How the scores miss TEST.EXPECTED_RESULTS.
    misses: list[str] = dataclasses.field(default_factory=list)


def predict_dataset(
    cfg: CfgNode, model: nn.Module, dataset: Dataset, world: World
) -> tuple[Dataset, list[Any]]:
    """The dataset with its unreadable files set aside, and a prediction for each remaining record."""
    task = task_of(cfg)
    set_float32_precision(cfg)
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
            raise Diverged(f"The model's output is not finite for {dataset.records[index]['name']}.")
    scored = dataclasses.replace(dataset, skipped=list(dataset.skipped))
    scored.set_aside(failures)
    return scored, [predictions[index] for index in sorted(predictions)]


def evaluate_model(cfg: CfgNode, model: nn.Module, datasets: list[Dataset], world: World) -> list[Evaluation]:
    task, evaluations = task_of(cfg), []
    for dataset in datasets:
        scored, predictions = predict_dataset(cfg, model, dataset, world)
        results = world.all_gather(task.score(cfg, scored, predictions) if world.is_main else {})[0]
        if seen := sum(record.get("seen", False) for record in scored.records):
            results["seen_in_training"] = seen
        entries = partial(task.entries, scored, predictions)
        evaluations.append(
            Evaluation(results, scored.skipped, cfg.DATALOADER.SKIP_BAD, entries, _misses(cfg, results))
        )
    return evaluations


def write_results(cfg: CfgNode, evaluations: list[Evaluation], origins: Sequence[Origin], out: Path) -> None:
    """results.json, and the predictions behind it."""
    for evaluation, origin in zip(evaluations, origins, strict=True):
        evaluation.results |= origin
    by_source = {source: e.results for source, e in zip(cfg.DATASETS.TEST, evaluations, strict=True)}
    write_json(out / RESULTS, evaluations[0].results if len(evaluations) == 1 else by_source, indent=2)
    for number, evaluation in enumerate(evaluations, 1):
        prefix = f"{number}_" * (len(evaluations) > 1)
        write_json(out / f"{prefix}{task_of(cfg).predictions_file}", evaluation.entries())
        evaluation.entries = list  # They need not travel to the launcher.


def _misses(cfg: CfgNode, results: dict[str, Any]) -> list[str]:
    misses = []
    for kind, name, expected, tolerance in cfg.TEST.EXPECTED_RESULTS:
        score = results.get(kind, {}).get(name)
        if not isinstance(score, int | float) or abs(score - expected) > tolerance:
            misses.append(f"{kind} {name} is {score}, not within {tolerance} of {expected}")
    return misses
