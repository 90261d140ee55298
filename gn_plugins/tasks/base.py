"""Task: all that differs between finding objects, labelling pixels and classifying."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
from detectron2.config import CfgNode
from PIL import Image
from torch import nn

from ..config import Changes, Settings
from ..config.validate import validate
from ..data.dataset import KIND_NAMES, Dataset
from ..data.loaders import Mapper
from ..data.media import IMAGE_SUFFIXES
from ..data.records import Annotation, Json, Record, Sample
from ..data.verify import verify_files
from ..errors import InputError
from ..modeling.norm_settings import check_norm_settings
from ..weights.convert.samples import Forward
from .recipe import Hardware, Recipe
from .results import Results, scores_in


class Table(NamedTuple):
    headers: list[str]
    rows: list[list[Any]]


class Task(ABC):
    """Says how one kind of model gets its data, how its output is evaluated and how it is drawn."""

    kind: ClassVar[str]  # Of the datasets that it takes.
    model_name: ClassVar[str]
    default_config: ClassVar[str]
    predictions_file: ClassVar[str]
    # The title of each main score, and its kind and name. Checkpoints are compared by the first.
    headlines: ClassVar[dict[str, tuple[str, str]]]
    # What ``predict`` takes from a folder.
    files_name: ClassVar[str] = "images"
    suffixes: ClassVar[frozenset[str]] = IMAGE_SUFFIXES
    # Whether every file is decoded before a run. Labelled files are too many for that.
    decodes_first: ClassVar[bool] = True
    # Whether the samples of a batch may differ in size.
    sizes_vary: ClassVar[bool] = True

    # How the names of the files end that ``watch`` writes. Empty if it takes no videos.
    video_outputs: ClassVar[tuple[str, ...]] = ()

    # The config.

    @abstractmethod
    def matches(self, cfg: CfgNode) -> bool:
        """Whether this is the task of the config's model."""

    @abstractmethod
    def check(self, settings: Settings) -> None:
        """Raises ``InputError`` for settings that this task would ignore."""

    @abstractmethod
    def class_counts(
        self, settings: Settings, classes: Sequence[str], data: Dataset | None
    ) -> Changes:
        """The keys that size the model's predictors. ``data`` is what the classes were read from, if any."""

    @abstractmethod
    def count_in(self, cfg: CfgNode) -> tuple[str, int]:
        """The key that holds the number of classes, or "" if no one key does, and that number."""

    @abstractmethod
    def follow(
        self, settings: Settings, training: Dataset | None, tested: Sequence[Dataset]
    ) -> Changes:
        """The other settings that follow from the data."""

    @abstractmethod
    def recorded_keys(self, cfg: CfgNode) -> tuple[str, ...]:
        """The keys that change a trained model's results, but not the shape of a tensor."""

    def recipe(self, data: Dataset, hardware: Hardware) -> Recipe:
        """Chooses the config and its settings for a run that is given no config."""
        return Recipe(self.default_config)

    def full_load(self, cfg: CfgNode) -> Changes:
        """Changes with which an untrained model has as much work as a trained one, for timing it."""
        return {}

    # The data.

    def accept(self, cfg: CfgNode, dataset: Dataset) -> Dataset:
        """The dataset as this task trains or scores on it."""
        if dataset.kind != self.kind:
            raise InputError(
                f"The config is for {self.model_name} and needs {KIND_NAMES[self.kind]}, "
                f"but {dataset.source} holds {KIND_NAMES.get(dataset.kind, dataset.kind)}."
            )
        dataset.findings.require_sound()
        return dataset

    def accept_unlabelled(self, dataset: Dataset) -> Dataset:
        """Returns the dataset for ``predict``, which needs only the files."""
        if dataset.in_memory or dataset.kind == "video":
            raise InputError(
                f"The model is {self.model_name}, but {dataset.source} lists no {self.files_name}."
            )
        return dataset

    def require_fit(self, cfg: CfgNode, dataset: Dataset) -> None:  # noqa: B027
        """Raises ``InputError`` for data that does not fit the final config."""

    def verify(self, dataset: Dataset) -> None:
        """Decodes every file, and sets the bad ones aside."""
        verify_files(dataset)

    def learnable(self, records: list[Record]) -> list[Record]:
        """Returns the records that have something to learn from."""
        return records

    def trainable(self, cfg: CfgNode, records: list[Record]) -> list[Record]:
        return self.learnable(records) if cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS else records

    def require_labels(self, dataset: Dataset) -> None:  # noqa: B027
        """Raises ``InputError`` if the dataset has nothing to learn or to evaluate."""

    def labels_of(self, record: Record) -> list[int]:
        return [record["label"]]

    @abstractmethod
    def mapper(
        self,
        cfg: CfgNode,
        training: bool,
        extra: Sequence[Any] = (),
        instead: Sequence[Any] | None = None,
    ) -> Mapper:
        """Builds the mapper. ``extra`` adds to the config's augmentations, and ``instead`` replaces them."""

    def record_of(self, given: Any) -> Record:
        """Returns the record for a path, a PIL image or an RGB array that is given to a Predictor."""
        if isinstance(given, str | Path):
            return {"file_name": str(Path(given).expanduser())}
        if isinstance(given, np.ndarray) and given.dtype == np.uint8 and given.shape[2:] == (3,):
            given = Image.fromarray(given)
        if not isinstance(given, Image.Image):
            found = (
                f"{given.dtype} {given.shape}"
                if isinstance(given, np.ndarray)
                else type(given).__name__
            )
            raise InputError(
                f"Give a path, a PIL image or an RGB uint8 array (H, W, 3), and not {found}."
            )
        return {"file_name": "the image", "picture": given}

    # The predictions.

    def batches_in_testing(self, model: nn.Module) -> bool:
        """Whether a model is tested on micro-batches, and not on one file at a time."""
        return False

    @abstractmethod
    def answer(self, cfg: CfgNode, model: nn.Module, samples: list[Sample]) -> list[Any]:
        """For each sample, what a Predictor returns."""

    @abstractmethod
    def predict(self, cfg: CfgNode, model: nn.Module, samples: list[Sample]) -> list[Any]:
        """For each sample, a prediction small enough to keep for a whole dataset."""

    def calibration(self, samples: list[Sample]) -> tuple[list[Any], Forward | None]:
        """The ``batches`` and the ``forward`` with which ``convert_to_group_norm`` takes this model."""
        return [samples], None

    def threshold_keys(self, cfg: CfgNode) -> tuple[str, ...]:
        """The keys that hold the least score of a prediction."""
        return ()

    def warn_of(self, cfg: CfgNode, records: Sequence[Record]) -> bool:
        """Warns if these inputs are too unlike the training data's, and returns whether it did."""
        return False

    def is_worth_watching(self, cfg: CfgNode, path: str) -> bool:
        """Whether ``predict`` follows this video through time without being asked."""
        return bool(self.video_outputs)

    def watch(
        self, cfg: CfgNode, model: nn.Module, path: str, outputs: Sequence[Path], threshold: float
    ) -> str:
        """Follows a video through time, writes ``outputs``, and sums up in a few words."""
        raise NotImplementedError

    def as_labels(self, prediction: Any, threshold: float) -> list[Annotation]:
        """The objects that ``predict --labels`` writes."""
        raise InputError(
            f"--labels writes a detector's objects, but the model is {self.model_name}."
        )

    def second_try(
        self, settings: Settings, dataset: Dataset, predictions: Sequence[Any]
    ) -> tuple[list[int], Changes]:
        """Returns the indexes of the files to predict again, and the config changes to do it with."""
        return [], {}

    @abstractmethod
    def score(self, cfg: CfgNode, dataset: Dataset, predictions: Sequence[Any]) -> Results:
        """Returns the metrics for results.json."""

    def headline(self, results: Results) -> float | None:
        kind, name = next(iter(self.headlines.values()))
        return scores_in(results, kind)[name]

    @abstractmethod
    def entries(self, dataset: Dataset, predictions: Sequence[Any]) -> list[Json]:
        """The contents of ``predictions_file``. Each has a "file_name"."""

    # What people see.

    @abstractmethod
    def tables(self, results: Results) -> list[Table]:
        """Returns the metrics as tables to print."""

    @abstractmethod
    def summary(self, dataset: Dataset) -> list[Table]:
        """What ``check`` says of each class."""

    @abstractmethod
    def draw_record(self, dataset: Dataset, record: Record) -> tuple[Image.Image, str]:
        """Returns a picture of a file with its annotations, and a caption."""

    @abstractmethod
    def draw_prediction(
        self, dataset: Dataset, record: Record, prediction: Any, threshold: float
    ) -> tuple[Image.Image, str]:
        """Returns a picture of a prediction, and a summary of it in words."""


T = TypeVar("T", bound=type[Task])
_TASKS: list[Task] = []


def register_task(task: T) -> T:
    """Registers a subclass of ``Task``. The task registered last is asked first if it matches a config."""
    _TASKS.insert(0, task())
    return task


def task_of(cfg: CfgNode) -> Task:
    return next(task for task in _TASKS if task.matches(cfg))


def video_endings() -> tuple[str, ...]:
    return tuple(ending for task in _TASKS for ending in task.video_outputs)


def predictions_files() -> list[str]:
    return sorted({task.predictions_file for task in _TASKS})


def task_for(dataset: Dataset) -> Task:
    """The plainest task that takes this kind of data."""
    return next(task for task in reversed(_TASKS) if task.kind == dataset.kind)


def check_settings(settings: Settings) -> None:
    validate(settings)
    task_of(settings.cfg).check(settings)
    check_norm_settings(settings.cfg)
