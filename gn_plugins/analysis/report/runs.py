"""What a report needs from a run's folder. Any file may be missing, and no checkpoint is read."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...config.yaml_file import read_settings
from ...data.media import normalized
from ...errors import InputError, capped
from ...files import Json, read_json
from ..json_lines import read_steps
from ..monitor_file import FILE_NAME as MONITOR_FILE


class ScoreKind(NamedTuple):
    """How a report shows one kind of score in results.json."""

    title: str
    # The key of its main score, and that score's name.
    headline: str
    headline_title: str


KINDS = {
    "bbox": ScoreKind("Boxes", "AP", "Box AP"),
    "segm": ScoreKind("Masks", "AP", "Mask AP"),
    "keypoints": ScoreKind("Keypoints", "AP", "Keypoint AP"),
    "sem_seg": ScoreKind("Semantic segmentation", "mIoU", "IoU"),
    "panoptic_seg": ScoreKind("Panoptic segmentation", "PQ", "PQ"),
    "classification": ScoreKind("Classification", "top1", "Top-1"),
}
# The file of the predictions, by the first of these kinds of score that a validation has.
_PREDICTION_FILES = {"classification": "predictions.json", "bbox": "coco_results.json"}
_NO_SCORES = ("data", "weights", "predictions", "median", "best_f1")
_RUN_FILES = ("config.yaml", "metrics.json", "results.json", MONITOR_FILE)
_MOST_POINTS = 100

Scores = dict[str, float | None]


@dataclass
class Validation:
    """One validation set's results. The scores are by kind, such as "bbox"."""

    title: str
    # The data that the predictions are of. Results from 0.2.0 do not say, so the config does.
    source: str
    weights: str
    scores: dict[str, Scores]
    per_class: dict[str, Scores]
    failed: list[str]
    predictions: Path


@dataclass
class Run:
    """What one folder of a train or eval command holds."""

    name: str
    folder: Path
    settings: Json
    steps_done: int
    # Steps and values as (2, points), averaged down to few enough points to read.
    curves: dict[str, np.ndarray]
    validations: list[Validation]

    @property
    def task(self) -> str:
        if "loss_sem_seg" in self.curves:
            return "Segmentation"
        is_classifier = self.settings.get("MODEL.META_ARCHITECTURE") == "Classifier"
        if is_classifier or any("classification" in own.scores for own in self.validations):
            return "Classification"
        return "Detection"

    @property
    def progress(self) -> str:
        planned = self.settings.get("SOLVER.MAX_ITER")
        if not isinstance(planned, int):
            if self.steps_done:
                return f"{self.steps_done:,} steps"
            return "evaluation only"
        # The plan of a run with --minutes may be too short.
        is_done = self.steps_done >= planned and "max_iter" not in self.curves
        if is_done or (self.folder / "model_final.pth").exists():
            return f"{planned:,} steps"
        return f"unfinished: {self.steps_done:,} of {planned:,} steps"


def read_runs(folders: Sequence[Path]) -> list[Run]:
    """Returns a ``Run`` for each distinct folder, in order. Raises ``InputError`` for any other."""
    for folder in folders:
        if not any((folder / name).is_file() for name in _RUN_FILES):
            raise InputError(
                f"{folder} is not a folder with any of {capped(_RUN_FILES)}, so it holds no run. "
                "Give the --out of a train or eval command."
            )
    # Not resolved: a link's own name is the one that the user knows.
    by_target = {folder.resolve(): normalized(folder.absolute()) for folder in folders}
    distinct = list(by_target.values())
    return list(map(_read_run, distinct, _short_names(distinct)))


@contextmanager
def expecting_our_format(path: Path) -> Iterator[None]:
    """Turns an error from parsed contents of the wrong shape into an ``InputError`` on ``path``."""
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(
            f"{path} is not in the format that gn-plugins writes: {error!r:.120}"
        ) from None


def _short_names(folders: list[Path]) -> list[str]:
    """As few of the paths' last parts as tell them apart."""
    length = 1
    while len({folder.parts[-length:] for folder in folders}) < len(set(folders)):
        length += 1
    return [str(Path(*folder.parts[-length:])) for folder in folders]


def _read_run(folder: Path, name: str) -> Run:
    settings = {}
    if (folder / "config.yaml").exists():
        settings = read_settings(folder / "config.yaml")
    # Runs are told apart by the weights that they began with.
    if settings.get("MODEL.TRAINED_WEIGHTS"):
        settings["MODEL.WEIGHTS"] = settings.get("MODEL.INITIAL_WEIGHTS")
    with expecting_our_format(folder / "metrics.json"):
        steps_done, curves = _read_curves(folder / "metrics.json")
    with expecting_our_format(folder / "results.json"):
        validations = _read_validations(folder, name, settings)
    return Run(name, folder, settings, steps_done, curves, validations)


def _read_curves(path: Path) -> tuple[int, dict[str, np.ndarray]]:
    pairs: dict[str, array] = defaultdict(lambda: array("d"))
    steps_done = 0
    for line in read_steps(path):
        steps_done = line.pop("iteration") + 1
        for key, value in line.items():
            if isinstance(value, float | int):
                pairs[key].extend((steps_done, value))
    return steps_done, {key: _thinned(np.reshape(points, (-1, 2))) for key, points in pairs.items()}


def _thinned(points: np.ndarray) -> np.ndarray:
    parts = np.array_split(points, min(len(points), _MOST_POINTS))
    return np.transpose([part.mean(0) for part in parts])


def _read_validations(folder: Path, name: str, settings: Json) -> list[Validation]:
    path = folder / "results.json"
    if not path.exists():
        return []
    results = read_json(path)
    if results.keys() & {*KINDS, "data"}:
        sources = settings.get("DATASETS.TEST") or [""]
        return [_validation(name, str(sources[0]), results, folder, "")]
    names = _short_names(list(map(Path, results)))
    return [
        _validation(f"{name} on {short}", source, results[source], folder, f"{number}_")
        for number, (source, short) in enumerate(zip(results, names, strict=True), 1)
    ]


def _validation(title: str, source: str, results: Json, folder: Path, prefix: str) -> Validation:
    scores = {}
    per_class = {}
    failed = results.get("failed", [])
    for kind, entries in results.items():
        if not isinstance(entries, dict) or kind in _NO_SCORES:
            continue
        failed = entries.pop("failed", failed)
        # detectron2 writes a class's score as AP-name.
        named = {key.partition("-")[2]: entries.pop(key) for key in list(entries) if "-" in key}
        per_class[kind] = _numbers(entries.pop("per_class", named))
        scores[kind] = _numbers(entries)
    if not scores:
        raise KeyError(" or ".join(KINDS))
    if "seen_in_training" in results:
        title += " (training score)"
    files = (name for kind, name in _PREDICTION_FILES.items() if kind in scores)
    return Validation(
        title=title,
        source=results.get("data", {}).get("path", source),
        weights=results.get("weights", {}).get("path", ""),
        scores=scores,
        per_class=per_class,
        failed=list(failed),
        predictions=folder / (prefix + next(files, "segments.json")),
    )


def _numbers(entries: Json) -> Scores:
    return {
        key: None if value is None or math.isnan(value) else value for key, value in entries.items()
    }
