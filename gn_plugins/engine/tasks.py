"""The table of tasks: all that differs between detection and classifying videos, images or vectors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from torch import nn

from ..config.schedule import recipe_micro_batch
from ..data.classification_mappers import ImageMapper, VideoMapper
from ..data.dataset import Dataset, Record
from ..data.detection_mapper import DetectionMapper
from ..data.loaders import Mapper
from ..data.memory_mappers import VectorMapper
from ..evaluation.classification import as_predictions, classification_scores
from ..evaluation.coco_results import as_results, detections_of
from ..evaluation.coco_scores import Detections, coco_scores
from ..modeling.i3d import takes_clips
from ..modeling.mlp import takes_vectors
from ..modeling.rcnn import GNGeneralizedRCNN

Samples = list[dict[str, Any]]


@dataclass(frozen=True)
class Task:
    kind: str  # Of the datasets that it takes.
    model_name: str
    classes_key: str
    mapper: Callable[[CfgNode, bool], Mapper]
    predict: Callable[[CfgNode, nn.Module, Samples], list[Any]]
    score: Callable[[CfgNode, Dataset, Sequence[Any]], dict[str, Any]]
    entries: Callable[[Dataset, Sequence[Any]], list[Record]]
    predictions_file: str
    # Whether a model is tested on micro-batches, and not on one file at a time.
    batches_in_testing: Callable[[nn.Module], bool] = lambda _: False


def task_of(cfg: CfgNode) -> Task:
    if cfg.MODEL.META_ARCHITECTURE != "Classifier":
        return DETECTION
    if takes_vectors(cfg):
        return VECTOR
    return VIDEO if takes_clips(cfg) else IMAGE


def headline(results: dict[str, Any]) -> float | None:
    """The one score by which checkpoints are compared."""
    if "classification" in results:
        return results["classification"]["top1"]
    return results["bbox"]["AP"]


def _detect(_: CfgNode, model: Any, samples: Samples) -> list[Detections]:
    found = model.inference(samples, do_postprocess=False)
    return [detections_of(own, (s["height"], s["width"])) for own, s in zip(found, samples, strict=True)]


def _score_detections(cfg: CfgNode, dataset: Dataset, detections: Sequence[Detections]) -> dict[str, Any]:
    results = coco_scores(dataset, detections, ["bbox", "segm"] if cfg.MODEL.MASK_ON else ["bbox"])
    return results | ({"failed": [name for name, _ in dataset.skipped]} if dataset.skipped else {})


def _classify(cfg: CfgNode, model: nn.Module, samples: Samples) -> list[np.ndarray]:
    """Each sample's softmax, averaged over its views."""
    views = [{"image": view} for sample in samples for view in sample["views"]]
    size = recipe_micro_batch(cfg)
    probabilities = torch.cat([model(views[start : start + size]) for start in range(0, len(views), size)])
    return list(probabilities.unflatten(0, (len(samples), -1)).mean(dim=1).cpu().numpy())


def _score_classes(_: CfgNode, dataset: Dataset, probabilities: Sequence[np.ndarray]) -> dict[str, Any]:
    return {"classification": classification_scores(dataset, probabilities)}


DETECTION = Task(
    kind="coco",
    model_name="a detector",
    classes_key="MODEL.ROI_HEADS.NUM_CLASSES",
    mapper=DetectionMapper,
    predict=_detect,
    score=_score_detections,
    entries=as_results,
    predictions_file="coco_results.json",
    # In a stock model, an image's detections would depend on its batch-mates.
    batches_in_testing=lambda model: isinstance(model, GNGeneralizedRCNN) and model.is_together,
)
VIDEO = Task(
    kind="video",
    model_name="a video classifier",
    classes_key="MODEL.CLASSIFIER.NUM_CLASSES",
    mapper=VideoMapper,
    predict=_classify,
    score=_score_classes,
    entries=as_predictions,
    predictions_file="predictions.json",
)
IMAGE = replace(
    VIDEO,
    kind="image",
    model_name="an image classifier",
    mapper=ImageMapper,
    batches_in_testing=lambda _: True,
)
# It takes images too, as one long vector.
VECTOR = replace(IMAGE, kind="vector", model_name="an MLP", mapper=VectorMapper)
