"""Classifying images. The tasks for videos and for vectors derive from this one."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from detectron2.config import CfgNode
from PIL import Image, ImageOps
from torch import Tensor, nn

from ...config import Proposal, Rule
from ...config.schedule import recipe_micro_batch
from ...config.validate import ignored_by, require_unset
from ...data.dataset import Dataset
from ...data.image import read_picture
from ...data.records import Json, Record, Sample
from ...errors import Diverged
from ...modeling import Classifier
from ...modeling.backbones.mlp import MLP_DEFAULTS
from ...modeling.backbones.traits import traits_of
from ...modeling.builders import is_a
from ...weights.convert.samples import Forward
from ...weights.provenance import IMAGE_KEYS, RESNET_KEYS
from ..base import (
    Task,
    TaskConfig,
    TaskData,
    TaskEvaluator,
    TaskInference,
    TaskVisualizer,
    register_task,
)
from ..deep_images import propose_value_range
from ..fonts import keyed, lettering
from ..mirror import propose_flip
from ..pictures import MOST_CLASSES_SHOWN, with_caption
from ..precision import inference_precision
from ..recipe import clamp
from ..results import Results, Table
from .mappers import ImageMapper
from .recipes import image_recipe
from .scores import as_predictions, classification_scores, top_classes

DETECTOR_PREFIXES = (
    "MODEL.MASK_ON",
    "MODEL.KEYPOINT_ON",
    "INPUT.CROP.",
    "INPUT.MAX_SIZE_",
    "INPUT.TILE",
    "INPUT.STRETCH",
    "INPUT.SCALE_JITTER",
    "TEST.AUG.ENABLED",
    "TEST.BOTH_SHAPES",
    "VIS_PERIOD",
)
NO_COLOR_CHANGES = {"INPUT.COLOR_JITTER": 0.0, "INPUT.PCA_LIGHTING": 0.0}
NO_MLP = {f"MODEL.MLP.{name}": value for name, value in MLP_DEFAULTS.items()}
_VIEWS_TO_CALIBRATE = 5
_SMALLEST_PICTURE = 8
# A larger batch only waits for memory.
_MOST_VALUES_ON_A_CPU = 2**23
# The range of a drawn image's long side. Writing a picture takes time by the pixel.
_SIDES = (128, 640)


def are_pixels(values: np.ndarray) -> bool:
    """Whether these are whole numbers that reach into the upper half of 0 to 255."""
    in_range = values.min() >= 0 and 127 < values.max() <= 255
    return bool(in_range and (values == values.round()).all())


class ImageConfig(TaskConfig):
    recipe = staticmethod(image_recipe)

    def check(self, cfg: CfgNode) -> list[Proposal]:
        require_unset(cfg, NO_MLP, cfg.MODEL.BACKBONE.NAME)
        if cfg.INPUT.SMALL_IMAGES:
            require_unset(cfg, NO_COLOR_CHANGES, "a model with INPUT.SMALL_IMAGES")
        return [ignored_by(self.task.model_name, *DETECTOR_PREFIXES, "INPUT.MIN_SIZE_TRAIN")]

    def num_classes(self, cfg: CfgNode) -> tuple[str, int]:
        return "MODEL.CLASSIFIER.NUM_CLASSES", cfg.MODEL.CLASSIFIER.NUM_CLASSES

    def propose(
        self, cfg: CfgNode, training: Dataset | None, tested: Sequence[Dataset]
    ) -> list[Proposal]:
        proposals = [propose_value_range(cfg, training)]
        if training is not None and training.in_memory:
            values = {"INPUT.RANDOM_FLIP": "none", **NO_COLOR_CHANGES}
            subject = f"{training.source}, which is used without augmentation,"
            proposals.append(Proposal(Rule.DERIVED, values, subject))
        elif training is not None:
            proposals.append(propose_flip(cfg, [cfg.MODEL.CLASS_NAMES]))
        return proposals

    def recorded_keys(self, cfg: CfgNode) -> tuple[str, ...]:
        return (traits_of(cfg).shape_keys or RESNET_KEYS) + IMAGE_KEYS


class ImageData(TaskData):
    kind = "image"
    decodes_first = False
    sizes_vary = False
    mapper: ClassVar[type] = ImageMapper

    def accept(self, cfg: CfgNode, dataset: Dataset) -> Dataset:
        return super().accept(cfg, self.as_own_kind(dataset))

    def accept_unlabelled(self, dataset: Dataset) -> Dataset:
        dataset = self.as_own_kind(dataset)
        return dataset if dataset.kind == self.kind else super().accept_unlabelled(dataset)

    def as_own_kind(self, dataset: Dataset) -> Dataset:
        """Returns a dataset of another kind as one of this kind if it can be, and else as it is.

        Here, that is a table whose rows are square grey pictures.
        """
        if dataset.kind != "vector":
            return dataset
        values = dataset.values()
        side = math.isqrt(values.shape[1])
        if side < _SMALLEST_PICTURE or side**2 != values.shape[1] or not are_pixels(values):
            return dataset
        pictures = values.astype(np.uint8).reshape(-1, side, side)
        pairs = zip(dataset.records, pictures, strict=True)
        records = [record | {"values": picture} for record, picture in pairs]
        return replace(dataset, kind=self.kind, records=records)

    def hold_out(self, cfg: CfgNode, dataset: Dataset) -> tuple[Dataset, Dataset]:
        if cfg.DATASETS.HOLD_OUT_GROUPS and not dataset.in_memory:
            return super().hold_out(cfg, dataset)
        return dataset.split(cfg.DATASETS.HOLD_OUT)

    def fewest_to_hold_out(self, dataset: Dataset) -> int:
        return max(super().fewest_to_hold_out(dataset), 2 * len(dataset.classes))


class ClassifierInference(TaskInference):
    files_in_a_calibration_batch = 8

    def takes_batches(self, model: nn.Module) -> bool:
        return True

    def outputs(self, cfg: CfgNode, model: nn.Module, samples: list[Sample]) -> list[Tensor]:
        """Returns each sample's softmax of shape (classes,), averaged over its views."""
        views = [{"image": view} for sample in samples for view in sample["views"]]
        size = recipe_micro_batch(cfg)
        if cfg.MODEL.DEVICE == "cpu":
            size = clamp(_MOST_VALUES_ON_A_CPU // views[0]["image"].numel(), 1, size)
        with inference_precision(cfg, model):
            batches = [model(views[start : start + size]) for start in range(0, len(views), size)]
        return list(torch.cat(batches).unflatten(0, (len(samples), -1)).mean(dim=1).cpu())

    def predict(self, cfg: CfgNode, model: nn.Module, samples: list[Sample]) -> list[np.ndarray]:
        return [row.numpy() for row in self.outputs(cfg, model, samples)]

    def for_evaluators(self, cfg: CfgNode, model: nn.Module, samples: list[Sample]) -> list[Tensor]:
        return self.outputs(cfg, model, samples)

    def calibration(self, samples: list[Sample]) -> tuple[list[Tensor], Forward | None]:
        """Compares the logits, since probabilities hide the errors of all but the top classes."""
        views = []
        for sample in samples:
            stride = math.ceil(len(sample["views"]) / _VIEWS_TO_CALIBRATE)
            views.append(sample["views"][::stride])
        size = min(self.files_in_a_calibration_batch, math.ceil(len(views) / 10))
        batches = [torch.cat(views[start : start + size]) for start in range(0, len(views), size)]
        return batches, _logits


def _logits(model: Any, views: Tensor) -> Tensor:
    return model.logits(model.normalize(views)).mean(dim=1)


class ClassifierEvaluator(TaskEvaluator):
    predictions_file = "predictions.json"

    def score(self, cfg: CfgNode, dataset: Dataset, predictions: Sequence[np.ndarray]) -> Results:
        _require_finite(dataset, predictions)
        counts = Counter(record["label"] for record in dataset.records)
        return {
            "classification": classification_scores(dataset, predictions),
            "most_frequent_class": 100 * max(counts.values(), default=0) / (counts.total() or 1),
        }

    def entries(self, dataset: Dataset, predictions: Sequence[np.ndarray]) -> list[Json]:
        _require_finite(dataset, predictions)
        return as_predictions(dataset, predictions)

    def tables(self, results: Results) -> list[Table]:
        scores = results["classification"]
        counts = [scores["listed"], scores["scored"], len(scores["failed"])]
        row = ["all", scores["top1"], scores["top5"], *counts]
        tables = [Table(["", "top-1", "top-5", "listed", "scored", "failed"], [row])]
        rows = [list(pair) for pair in scores["per_class"].items()]
        if len(rows) <= MOST_CLASSES_SHOWN:
            tables.append(Table(["class", "top-1"], rows))
        return tables


def _require_finite(dataset: Dataset, predictions: Sequence[np.ndarray]) -> None:
    for record, row in zip(dataset.records, predictions, strict=True):
        if not np.isfinite(row).all():
            raise Diverged(f"The model's output is not finite for {record['name']}")


class ClassifierVisualizer(TaskVisualizer):
    def summary(self, dataset: Dataset) -> list[Table]:
        counts = Counter(record["label"] for record in dataset.records)
        if not counts:
            return []
        labels = sorted(counts) if dataset.numbered else range(len(dataset.classes))
        rows = [[dataset.classes[label], counts[label]] for label in labels]
        return [Table(["class", f"{dataset.kind}s"], rows)]

    def draw_record(self, dataset: Dataset, record: Record) -> tuple[Image.Image, str]:
        name = lettering(tuple(dataset.classes)).shown[record["label"]]
        return self.draw_file(record["file_name"], brief=True), f"{name}: {record['name']}"

    def draw_prediction(
        self, dataset: Dataset, record: Record, prediction: np.ndarray, threshold: float
    ) -> tuple[Image.Image, str]:
        def describe(names: Sequence[str]) -> str:
            tops = top_classes(prediction, names)
            return ", ".join(f"{top['class']} {top['score']:.0%}" for top in tops)

        caption = describe(lettering(tuple(dataset.classes)).shown)
        picture = with_caption(self.draw_file(record["file_name"], brief=False), caption, _SIDES[1])
        return picture, describe(keyed(dataset.classes))

    def draw_file(self, path: str, brief: bool) -> Image.Image:
        """Returns a picture of a file, which with ``brief`` is one of many on a sheet."""
        picture = read_picture(path)
        side = clamp(max(picture.size), *_SIDES)
        return ImageOps.contain(picture, (side, side))


@register_task
class ImageClassification(Task):
    """One label for each image, scored by the top-1 and the top-5 accuracy."""

    model_name = "an image classifier"
    default_config = "quick/resnet_gn.yaml"
    headlines: ClassVar = {"top-1": ("classification", "top1"), "top-5": ("classification", "top5")}
    hub_pipeline = "image-classification"

    config_class = ImageConfig
    data_class = ImageData
    inference_class = ClassifierInference
    evaluator_class = ClassifierEvaluator
    visualizer_class = ClassifierVisualizer

    def matches(self, cfg: CfgNode) -> bool:
        return is_a(cfg, Classifier) and traits_of(cfg).input == self.data.kind
