"""Runs a model over a dataset, each file exactly once on any number of processes, and scores it."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from detectron2.config import CfgNode
from detectron2.evaluation import inference_context
from torch import nn

from ..config.schedule import recipe_micro_batch
from ..data.dataset import Dataset
from ..data.loaders import InferenceSamples, build_loader
from ..data.records import Json
from ..files import write_json
from ..progress import progress
from ..tasks import Results, Task, task_of
from ..tasks.results import scores_in
from .checkpoint import Scores
from .devices import naming_memory_setting, torch_settings
from .distributed import Comm
from .results_folder import RESULTS, Origin


@dataclasses.dataclass
class Evaluation:
    task: Task
    results: Results
    # (name, reason) of each listed file that was not scored.
    failed: list[tuple[str, str]]
    skip_bad: bool = False
    # The predictions as they are written, in the first process.
    entries: Callable[[], list[Json]] = list
    # How the scores miss TEST.EXPECTED_RESULTS.
    misses: list[str] = dataclasses.field(default_factory=list)

    def scores(self) -> Scores:
        """The percentages, without the counts and lists."""
        kinds = [kind for kind, _ in self.task.headlines.values() if kind in self.results]
        return {
            kind: {
                name: s for name, s in scores_in(self.results, kind).items() if isinstance(s, float)
            }
            for kind in kinds
        }


def inference_batch_size(cfg: CfgNode, model: nn.Module) -> int:
    """Returns how many files the model takes at a time."""
    return recipe_micro_batch(cfg) if task_of(cfg).inference.takes_batches(model) else 1


def predict_dataset(
    cfg: CfgNode, model: nn.Module, dataset: Dataset, comm: Comm
) -> tuple[Dataset, list[Any]]:
    """The dataset with its unreadable files set aside, and a prediction for each remaining record."""
    task = task_of(cfg)
    # Like shapes meet, so that padding is least.
    ratios = [record.get("width", 1) / record.get("height", 1) for record in dataset.records]
    share = sorted(range(len(ratios)), key=ratios.__getitem__)[comm.rank :: comm.world_size]
    size = inference_batch_size(cfg, model)
    batches = [share[start : start + size] for start in range(0, len(share), size)]
    samples = InferenceSamples(dataset.records, task.data.mapper(cfg, False))
    workers = min(cfg.DATALOADER.NUM_WORKERS, max(len(batches) - 1, 0))
    loader = build_loader(samples, batches, workers, next(model.parameters()).device)

    predictions, failures = {}, {}
    remedy = "Lower SOLVER.MICRO_BATCH or INPUT.MIN_SIZE_TEST."
    with (
        torch_settings(cfg),
        inference_context(model),
        torch.no_grad(),
        naming_memory_setting(remedy),
    ):
        for batch in progress(loader, "Predicting", disable=not comm.is_main_process):
            failures.update(
                {sample["index"]: sample["error"] for sample in batch if "error" in sample}
            )
            if readable := [sample for sample in batch if "error" not in sample]:
                outputs = task.inference.predict(cfg, model, readable)
                predictions.update(
                    {s["index"]: output for s, output in zip(readable, outputs, strict=True)}
                )
    for theirs, their_failures in comm.all_gather((predictions, failures)):
        predictions, failures = predictions | theirs, failures | their_failures

    scored = dataclasses.replace(dataset, skipped=list(dataset.skipped))
    scored.set_aside(failures)
    return scored, [predictions[index] for index in sorted(predictions)]


def evaluate_model(
    cfg: CfgNode, model: nn.Module, datasets: list[Dataset], comm: Comm
) -> list[Evaluation]:
    task, evaluations = task_of(cfg), []
    for dataset in datasets:
        scored, predictions = predict_dataset(cfg, model, dataset, comm)
        results = comm.run_on_main(partial(task.evaluator.score, cfg, scored, predictions))
        if scored.skipped:
            results["failed"] = [name for name, _ in scored.skipped]
        if seen := sum(record.get("seen", False) for record in scored.records):
            results["seen_in_training"] = seen
        entries = partial(task.evaluator.entries, scored, predictions)
        evaluations.append(
            Evaluation(
                task,
                results,
                scored.skipped,
                cfg.DATALOADER.SKIP_BAD,
                entries,
                _misses(cfg, results),
            )
        )
    return evaluations


def write_results(
    cfg: CfgNode, evaluations: list[Evaluation], origins: Sequence[Origin], out: Path
) -> None:
    """results.json, and the predictions behind it."""
    for evaluation, origin in zip(evaluations, origins, strict=True):
        evaluation.results.update(cast(Results, origin))
    by_source = {
        source: e.results for source, e in zip(cfg.DATASETS.TEST, evaluations, strict=True)
    }
    write_json(
        out / RESULTS, evaluations[0].results if len(evaluations) == 1 else by_source, indent=2
    )
    for number, evaluation in enumerate(evaluations, 1):
        prefix = f"{number}_" * (len(evaluations) > 1)
        write_json(out / f"{prefix}{task_of(cfg).evaluator.predictions_file}", evaluation.entries())
        evaluation.entries = list  # They need not travel to the launcher.


def _misses(cfg: CfgNode, results: Results) -> list[str]:
    misses = []
    for kind, name, expected, tolerance in cfg.TEST.EXPECTED_RESULTS:
        score = scores_in(results, kind).get(name)
        if not isinstance(score, int | float) or abs(score - expected) > tolerance:
            misses.append(f"{kind} {name} is {score}, not within {tolerance} of {expected}")
    return misses
