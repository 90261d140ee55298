"""Runs a model over a dataset, each file once on any number of processes, and scores it."""

import dataclasses
from collections import UserList
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import torch
from detectron2.config import CfgNode
from detectron2.evaluation import DatasetEvaluator, inference_context
from detectron2.utils.comm import is_main_process
from torch import nn
from torch.utils.data import DataLoader

from ..config.schedule import recipe_micro_batch
from ..data.dataset import Dataset
from ..data.loaders import InferenceSamples, build_loader
from ..data.records import Json, Sample
from ..errors import InputError, UnreadableFile
from ..files import write_json
from ..progress import progress
from ..tasks import Results, Task, task_of
from ..tasks.base import Prediction, inference_batch_size
from ..tasks.precision import runs_in_bf16
from ..tasks.results import scores_in
from .checkpoint import Scores
from .devices import catch_out_of_memory, torch_settings
from .distributed import Comm
from .results_folder import RESULTS, Provenance
from .threads import sharing_cores


@dataclasses.dataclass(eq=False, repr=False)
class Evaluation(dict):
    """The outcome of scoring one dataset. As a dict, it is what detectron2's evaluators return.

    Attributes:
        task: The model's task.
        results: What results.json holds for the dataset.
        failed: The name of each listed file that was not scored, and the reason.
        skip_bad: Whether the user has allowed such files.
        entries: Returns the predictions as they are written.
        misses: How the scores miss TEST.EXPECTED_RESULTS.
        num_files: How many files were scored, if that is known.
        is_scored: False for a dataset without annotations.
    """

    task: Task
    results: Results
    failed: list[tuple[str, str]]
    skip_bad: bool = False
    entries: Callable[[], list[Json]] = list
    misses: list[str] = dataclasses.field(default_factory=list)
    num_files: int | None = None
    is_scored: bool = True

    @property
    def headline(self) -> float | None:
        """The task's main score, such as the box AP."""
        with suppress(KeyError):  # Another evaluator may not have it.
            return self.task.headline(self.results)
        return None

    def scores(self) -> Scores:
        """Returns the percentages by kind and name, without the counts and lists."""
        scores = {}
        for kind, _ in self.task.headlines.values():
            if kind in self.results:
                entries = scores_in(self.results, kind).items()
                scores[kind] = {name: value for name, value in entries if isinstance(value, float)}
        return scores


@contextmanager
def inferring(cfg: CfgNode, model: nn.Module) -> Iterator[None]:
    """The context in which a trained model is run."""
    with (
        torch_settings(cfg),
        inference_context(model) if model.training else nullcontext(),  # It visits every layer.
        torch.no_grad(),
        catch_out_of_memory("Lower SOLVER.MICRO_BATCH or INPUT.MIN_SIZE_TEST."),
    ):
        yield


class Outputs(UserList):
    """A model's outputs for some samples, in the form that the evaluator asks for."""

    def __init__(self, cfg: CfgNode, model: nn.Module, samples: list[Sample]) -> None:
        self.inference = task_of(cfg).inference
        self.precision = "bf16" if runs_in_bf16(cfg, model) else "fp32"
        size = inference_batch_size(cfg, model)
        self.calls = [(cfg, model, samples[i : i + size]) for i in range(0, len(samples), size)]

    @cached_property
    def data(self) -> list[Any]:  # type: ignore[override]
        """As detectron2's evaluators take them."""
        return [own for call in self.calls for own in self.inference.for_evaluators(*call)]

    def predictions(self) -> list[Prediction]:
        return [own for call in self.calls for own in self.inference.predict(*call)]


class Evaluator(DatasetEvaluator):
    """Scores a dataset as its task does. Every process must call ``evaluate``, and gets the scores.

    A file that no process has predicted counts as failed.
    """

    def __init__(self, cfg: CfgNode, dataset: Dataset, comm: Comm) -> None:
        self.cfg = cfg
        self.dataset = dataset
        self.comm = comm
        # Another loader's samples do not say where they are in the dataset.
        self.indexes = {record.get("image_id"): i for i, record in enumerate(dataset.records)}

    def reset(self) -> None:
        self.predictions: dict[int, Prediction] = {}
        self.failures: dict[int, str] = {}
        self.precision = "fp32"

    def process(self, inputs: list[Sample], outputs: Outputs) -> None:
        if not isinstance(outputs, Outputs):
            raise InputError("Run this evaluator with gn_plugins.Trainer.test(cfg, model).")
        self.precision = outputs.precision
        for sample, prediction in zip(inputs, outputs.predictions(), strict=True):
            index = sample["index"] if "index" in sample else self.indexes[sample["image_id"]]
            self.predictions[index] = prediction

    def gather(self) -> tuple[Dataset, list[Prediction]]:
        """Returns a copy of the dataset with its failed files set aside, and their predictions."""
        predictions: dict[int, Prediction] = {}
        failures = dict.fromkeys(range(len(self.dataset.records)), "the loader did not give it")
        for their_predictions, theirs in self.comm.all_gather((self.predictions, self.failures)):
            predictions |= their_predictions
            failures |= theirs
        scored = dataclasses.replace(self.dataset, skipped=list(self.dataset.skipped))
        scored.set_aside({i: reason for i, reason in failures.items() if i not in predictions})
        return scored, [predictions[index] for index in sorted(predictions)]

    def evaluate(self) -> Evaluation:
        cfg = self.cfg
        task = task_of(cfg)
        scored, predictions = self.gather()
        results: Results = {}
        if scored.is_scored:
            results = self.comm.run_on_main(partial(task.evaluator.score, cfg, scored, predictions))
            results["precision"] = self.precision
        if scored.skipped:
            results["failed"] = [name for name, _ in scored.skipped]
        if seen := sum(record.get("seen", False) for record in scored.records):
            results["seen_in_training"] = seen
        evaluation = Evaluation(
            task,
            results,
            scored.skipped,
            cfg.DATALOADER.SKIP_BAD,
            partial(task.evaluator.entries, scored, predictions),
            _misses(cfg, results),
            len(scored.records),
            scored.is_scored,
        )
        evaluation.update(evaluation.scores())
        return evaluation


def build_test_loader(cfg: CfgNode, dataset: Dataset, comm: Comm) -> DataLoader:
    """Returns a loader of this process's share of ``dataset``, in micro-batches."""
    # Like shapes meet, so that padding is least.
    ratios = [record.get("width", 1) / record.get("height", 1) for record in dataset.records]
    share = sorted(range(len(ratios)), key=ratios.__getitem__)[comm.rank :: comm.world_size]
    size = recipe_micro_batch(cfg)
    batches = [share[start : start + size] for start in range(0, len(share), size)]
    samples = InferenceSamples(dataset.records, task_of(cfg).data.mapper(cfg, False))
    workers = min(cfg.DATALOADER.NUM_WORKERS, max(len(batches) - 1, 0))
    return build_loader(samples, batches, workers, cfg.MODEL.DEVICE.startswith("cuda"))


def run_evaluator(
    cfg: CfgNode, model: nn.Module, loader: Iterable, evaluator: DatasetEvaluator
) -> Any:
    """detectron2's ``inference_on_dataset``, with the task's own way of running the model."""
    _process_all(cfg, model, loader, evaluator)
    results = evaluator.evaluate()
    return {} if results is None else results  # A stock evaluator answers only the main process.


def predict_dataset(
    cfg: CfgNode, model: nn.Module, dataset: Dataset
) -> tuple[Dataset, list[Prediction]]:
    """Predicts each file of ``dataset``, and returns what ``Evaluator.gather`` does."""
    evaluator = Evaluator(cfg, dataset, Comm())
    _process_all(cfg, model, build_test_loader(cfg, dataset, Comm()), evaluator)
    return evaluator.gather()


def _process_all(
    cfg: CfgNode, model: nn.Module, loader: Iterable, evaluator: DatasetEvaluator
) -> None:
    evaluator.reset()
    with inferring(cfg, model):
        for batch in sharing_cores(progress(loader, "Predicting", hidden=not is_main_process())):
            readable = []
            for sample in batch:
                if "error" not in sample:
                    readable.append(sample)
                elif isinstance(evaluator, Evaluator):
                    evaluator.failures[sample["index"]] = sample["error"]
                else:
                    raise UnreadableFile(sample["file_name"], sample["error"])
            if readable:
                evaluator.process(readable, Outputs(cfg, model, readable))


def by_dataset(names: Sequence[str], results: Sequence[Any]) -> Any:
    """Returns the results of one dataset as they are, and those of several by their names."""
    return results[0] if len(results) == 1 else dict(zip(names, results, strict=True))


def write_results(
    cfg: CfgNode, evaluations: list[Evaluation], provenances: Sequence[Provenance], out: Path
) -> None:
    """Writes results.json, and the predictions behind it.

    Args:
        cfg: The config, whose DATASETS.TEST names the datasets.
        evaluations: One for each dataset.
        provenances: For each dataset, the data and the weights that were scored.
        out: The folder to write into.
    """
    is_single = len(evaluations) == 1
    for evaluation, own in zip(evaluations, provenances, strict=True):
        evaluation.results |= cast(Results, own)
    results = by_dataset(cfg.DATASETS.TEST, [evaluation.results for evaluation in evaluations])
    write_json(out / RESULTS, results, indent=2)
    for number, evaluation in enumerate(evaluations, 1):
        name = evaluation.task.evaluator.predictions_file
        if not is_single:
            name = f"{number}_{name}"
        write_json(out / name, evaluation.entries())
        evaluation.entries = list  # They need not travel to the launcher.


def _misses(cfg: CfgNode, results: Results) -> list[str]:
    misses = []
    for kind, name, expected, tolerance in cfg.TEST.EXPECTED_RESULTS:
        score = scores_in(results, kind).get(name)
        if not isinstance(score, int | float) or abs(score - expected) > tolerance:
            misses.append(f"{kind} {name} is {score}, not within {tolerance} of {expected}")
    return misses
