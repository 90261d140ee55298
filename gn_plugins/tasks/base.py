"""A task is all that differs between finding objects, labelling pixels and classifying.

It is made of one part for each role, and each role is a small class in this module.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np
from detectron2.config import CfgNode
from PIL import Image
from torch import nn

from ..analysis.report.predictions import DetectorErrors
from ..config import Proposal, Rule, Values
from ..config.schedule import recipe_micro_batch
from ..data.dataset import KIND_NAMES, Dataset
from ..data.hold_out import hold_out_groups
from ..data.image import read_picture
from ..data.loaders import Mapper
from ..data.media import IMAGE_SUFFIXES
from ..data.records import Annotation, Json, Record, Sample
from ..data.verify import verify_files
from ..errors import InputError
from ..weights.convert.samples import Forward
from .recipe import Hardware, Recipe
from .results import Results, Table, scores_in

# What ``TaskInference.predict`` keeps of a sample's output. Each task has its own form.
Prediction = Any


class _Part:
    def __init__(self, task: "Task") -> None:
        self.task = task


class TaskConfig(_Part, ABC):
    """Checks a config, and proposes the values that follow from the data."""

    @abstractmethod
    def check(self, cfg: CfgNode) -> list[Proposal]:
        """Raises ``InputError`` for a bad config, and returns the keys that the model ignores."""

    @abstractmethod
    def num_classes(self, cfg: CfgNode) -> tuple[str, int]:
        """Returns the key that holds the number of classes, or "" if none does, and that number."""

    def class_counts(self, cfg: CfgNode, classes: Sequence[str], data: Dataset | None) -> Values:
        """Returns the values that size the model's predictors.

        ``data`` is the dataset that the classes were read from, if there is one.
        """
        key, _ = self.num_classes(cfg)
        return {key: len(classes)}

    @abstractmethod
    def propose(
        self, cfg: CfgNode, training: Dataset | None, tested: Sequence[Dataset]
    ) -> list[Proposal]:
        """Returns the other values that follow from the data.

        Args:
            cfg: The config, which already has its classes.
            training: The training data, or None for a model that is only run.
            tested: The data that the model will be run on.
        """

    @abstractmethod
    def recorded_keys(self, cfg: CfgNode) -> tuple[str, ...]:
        """Returns the keys that change a trained model's results, but not a tensor's shape."""

    def recipe(self, data: Dataset, hardware: Hardware) -> Recipe:
        """Chooses the config and its settings for a run that is given no config."""
        return Recipe(self.task.default_config)


class TaskData(_Part, ABC):
    """Accepts datasets, and maps their records to a model's samples.

    Attributes:
        kind: The ``Dataset.kind`` that it takes.
        files_name: What messages call its files.
        suffixes: What ``predict`` takes from a folder.
        decodes_first: Whether every file is decoded before a run. A classifier has too many.
        sizes_vary: Whether the samples of a batch may differ in size.
    """

    kind: ClassVar[str]
    files_name: ClassVar[str] = "images"
    suffixes: ClassVar[frozenset[str]] = IMAGE_SUFFIXES
    decodes_first: ClassVar[bool] = True
    sizes_vary: ClassVar[bool] = True

    def accept(self, cfg: CfgNode, dataset: Dataset) -> Dataset:
        """Returns the dataset as this task trains or scores on it, or raises ``InputError``."""
        if dataset.kind != self.kind:
            raise InputError(
                f"The config is for {self.task.model_name} and needs {KIND_NAMES[self.kind]}, "
                f"but {dataset.source} holds {KIND_NAMES.get(dataset.kind, dataset.kind)}."
            )
        dataset.findings.require_sound()
        return dataset

    def accept_unlabelled(self, dataset: Dataset) -> Dataset:
        """Returns the dataset for ``predict``, which needs only the files."""
        if dataset.in_memory or (dataset.kind == "video") != (self.kind == "video"):
            raise InputError(
                f"The model is {self.task.model_name}, "
                f"but {dataset.source} lists no {self.files_name}."
            )
        return dataset

    def require_fit(self, cfg: CfgNode, dataset: Dataset) -> None:
        """Raises ``InputError`` for data that does not fit the final config."""

    def require_labels(self, dataset: Dataset) -> None:
        """Raises ``InputError`` if the dataset has nothing to learn or to evaluate."""

    def verify(self, dataset: Dataset) -> None:
        """Decodes every file, and sets the bad ones aside."""
        verify_files(dataset)

    def labels_of(self, record: Record) -> list[int]:
        """Returns the class index of each of the record's objects, or of the whole record."""
        return [record["label"]]

    def with_labels(self, records: list[Record]) -> list[Record]:
        """Returns the records that have something to learn from."""
        return records

    def trainable(self, cfg: CfgNode, records: list[Record]) -> list[Record]:
        """Returns the records that this config trains on."""
        return self.with_labels(records) if cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS else records

    def hold_out(self, cfg: CfgNode, dataset: Dataset) -> tuple[Dataset, Dataset]:
        """Returns what remains for training, and the share in DATASETS.HOLD_OUT."""
        return dataset.parted(hold_out_groups(dataset, cfg.DATASETS.HOLD_OUT))

    def fewest_to_hold_out(self, dataset: Dataset) -> int:
        """Returns how many records a dataset needs for a recipe to hold some of them out."""
        return 10

    @abstractmethod
    def mapper(
        self,
        cfg: CfgNode,
        training: bool,
        extra: Sequence[Any] = (),
        instead: Sequence[Any] | None = None,
    ) -> Mapper:
        """Builds the function from a record to a sample.

        Args:
            cfg: Says how to resize and to augment.
            training: Whether the samples are for training, and so have targets.
            extra: Augmentations that follow the config's.
            instead: Augmentations that replace the config's.
        """

    def record_of(self, given: object) -> Record:
        """Returns the record for a path, a PIL image or an RGB array given to a ``Predictor``."""
        if isinstance(given, str | Path):
            return {"file_name": str(Path(given).expanduser())}
        if isinstance(given, np.ndarray) and given.dtype == np.uint8 and given.shape[2:] == (3,):
            given = Image.fromarray(given)
        if isinstance(given, Image.Image):
            return {"file_name": "the image", "picture": given}
        found = type(given).__name__
        if isinstance(given, np.ndarray):
            found = f"{given.dtype} {given.shape}"
        raise InputError(
            f"Give a path, a PIL image or an RGB uint8 array (H, W, 3), and not {found}."
        )

    def read_pixels(self, cfg: CfgNode, path: str) -> np.ndarray:
        """Returns a file as an exported model takes it: RGB uint8 (H, W, 3) or (T, H, W, 3)."""
        return np.asarray(read_picture(path, None, cfg.INPUT.VALUE_RANGE))


class TaskInference(_Part, ABC):
    """Runs a trained model."""

    def takes_batches(self, model: nn.Module) -> bool:
        """Whether the model is run on micro-batches, and not on one file at a time."""
        return False

    @abstractmethod
    def outputs(self, cfg: CfgNode, model: nn.Module, samples: list[Sample]) -> list[Any]:
        """Returns for each sample what a ``Predictor`` returns."""

    @abstractmethod
    def predict(self, cfg: CfgNode, model: nn.Module, samples: list[Sample]) -> list[Prediction]:
        """Returns for each sample a prediction that is small enough to keep for a whole dataset."""

    def for_evaluators(self, cfg: CfgNode, model: nn.Module, samples: list[Sample]) -> list[Any]:
        """Returns for each sample what detectron2's own evaluators take."""
        return model(samples)

    def calibration(self, samples: list[Sample]) -> tuple[list[Any], Forward | None]:
        """Returns the ``batches`` and ``forward`` that ``convert_to_group_norm`` is to take."""
        return [samples], None

    def threshold_keys(self, cfg: CfgNode) -> tuple[str, ...]:
        """Returns the keys that hold the lowest score of a prediction."""
        return ()

    def warn_of_inputs(self, cfg: CfgNode, records: Sequence[Record]) -> bool:
        """Warns if these inputs are too unlike the training data, and returns whether it did."""
        return False

    def find_truncated(self, cfg: CfgNode, predictions: Sequence[Prediction]) -> list[int]:
        """Returns the indexes of the predictions that TEST.DETECTIONS_PER_IMAGE has cut short."""
        return []

    def higher_limits(self, cfg: CfgNode) -> Proposal:
        """Proposes the limits with which to predict such files again."""
        return Proposal(Rule.ADAPTED, {})


class TaskEvaluator(_Part, ABC):
    """Scores predictions.

    Attributes:
        predictions_file: The name of the JSON file that holds them.
    """

    predictions_file: ClassVar[str]

    @abstractmethod
    def score(self, cfg: CfgNode, dataset: Dataset, predictions: Sequence[Prediction]) -> Results:
        """Returns the metrics for results.json, from a prediction for each record."""

    @abstractmethod
    def entries(self, dataset: Dataset, predictions: Sequence[Prediction]) -> list[Json]:
        """Returns the contents of ``predictions_file``. Each entry has a "file_name"."""

    @abstractmethod
    def tables(self, results: Results) -> list[Table]:
        """Returns the metrics as tables to print."""

    def as_labels(self, prediction: Prediction, threshold: float) -> list[Annotation]:
        """Returns the objects that ``predict --labels`` writes."""
        raise InputError(
            f"--labels writes a detector's objects, but the model is {self.task.model_name}."
        )

    def score_file(self, dataset: Dataset, path: Path) -> Results:
        """Returns the metrics of a file of predictions."""
        raise InputError(
            f"--predictions scores detections, so {dataset.source} must have annotated objects."
        )

    def explain_errors(self, dataset: Dataset, entries: list[Json], score: float) -> DetectorErrors:
        """Returns what ``report`` shows of the predictions ``entries``, whose AP is ``score``."""
        raise InputError(f"{dataset.source} has no annotated objects.")


class TaskVisualizer(_Part, ABC):
    """Shows datasets and predictions to people."""

    @abstractmethod
    def summary(self, dataset: Dataset) -> list[Table]:
        """Returns what ``check`` says of each class."""

    @abstractmethod
    def draw_record(self, dataset: Dataset, record: Record) -> tuple[Image.Image, str]:
        """Returns a picture of a file with its annotations, and a caption."""

    @abstractmethod
    def draw_prediction(
        self, dataset: Dataset, record: Record, prediction: Prediction, threshold: float
    ) -> tuple[Image.Image, str]:
        """Returns a picture of a prediction, and a summary of it in words."""


class VideoAnnotator(_Part):
    """Runs a model through a whole video. This base class takes no videos.

    Attributes:
        endings: How the names of the files end that ``annotate`` writes.
    """

    endings: ClassVar[tuple[str, ...]] = ()

    def annotates_by_default(self, cfg: CfgNode, path: str) -> bool:
        """Whether ``predict`` annotates this video without being asked to."""
        return True

    def annotate(
        self, cfg: CfgNode, model: nn.Module, path: str, outputs: Sequence[Path], threshold: float
    ) -> str:
        """Writes one file of ``outputs`` for each of ``endings``, and returns a short summary."""
        raise NotImplementedError


class Task(ABC):
    """One kind of model. A subclass names the class of each part, and gets an instance of each.

    Attributes:
        model_name: What messages call the model, such as "a detector".
        default_config: The shipped config for such a model.
        headlines: The title of each main score, and its kind and name in results.json.
            Checkpoints are compared by the first.
        hub_pipeline: The Hugging Face Hub's name for the task.
    """

    model_name: ClassVar[str]
    default_config: ClassVar[str]
    headlines: ClassVar[dict[str, tuple[str, str]]]
    hub_pipeline: ClassVar[str] = ""

    config_class: ClassVar[type[TaskConfig]]
    data_class: ClassVar[type[TaskData]]
    inference_class: ClassVar[type[TaskInference]]
    evaluator_class: ClassVar[type[TaskEvaluator]]
    visualizer_class: ClassVar[type[TaskVisualizer]]
    video_class: ClassVar[type[VideoAnnotator]] = VideoAnnotator

    def __init__(self) -> None:
        self.config = self.config_class(self)
        self.data = self.data_class(self)
        self.inference = self.inference_class(self)
        self.evaluator = self.evaluator_class(self)
        self.visualizer = self.visualizer_class(self)
        self.video = self.video_class(self)

    @abstractmethod
    def matches(self, cfg: CfgNode) -> bool:
        """Whether this is the task of the config's model."""

    def headline(self, results: Results) -> float | None:
        """Returns the score by which checkpoints are compared."""
        kind, name = next(iter(self.headlines.values()))
        return scores_in(results, kind)[name]


TaskClass = TypeVar("TaskClass", bound=type[Task])
TASKS: list[Task] = []


def register_task(task: TaskClass) -> TaskClass:
    """Registers a subclass of ``Task``. The latest is asked first whether it matches a config."""
    for name, value in vars(task).items():
        if callable(value) and not name.startswith("_") and name not in _TASK_NAMES:
            raise InputError(
                f"Nothing would call {task.__name__}.{name}. Override it in one of the task's "
                "parts, such as its evaluator_class, or start its name with an underscore."
            )
    TASKS.insert(0, task())
    return task


_TASK_NAMES = {*vars(Task), *Task.__annotations__}


def task_of(cfg: CfgNode) -> Task:
    """Returns the task of the config's model."""
    return next(task for task in TASKS if task.matches(cfg))


def task_for(dataset: Dataset) -> Task:
    """Returns the plainest task that takes this kind of data."""
    return next(task for task in reversed(TASKS) if task.data.kind == dataset.kind)


def inference_batch_size(cfg: CfgNode, model: nn.Module) -> int:
    """Returns how many files the model takes at a time."""
    if task_of(cfg).inference.takes_batches(model):
        return recipe_micro_batch(cfg)
    return 1
