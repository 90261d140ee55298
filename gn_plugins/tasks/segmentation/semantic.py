"""Semantic segmentation, scored by the mean IoU of the classes."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import ClassVar

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import transforms as T
from detectron2.modeling import SEM_SEG_HEADS_REGISTRY, SemanticSegmentor
from hotcoco.metrics import mean_iou
from hotcoco.semantic import SemanticEval
from PIL import Image
from torch import nn

from ...config import Proposal, Rule
from ...config.validate import require_registered, require_unset
from ...data.dataset import Dataset
from ...data.media import map_in_threads
from ...data.records import Annotation, Record, Sample, Segment
from ...errors import InputError, UnreadableFile
from ...modeling.builders import is_a
from ...weights.provenance import SEMANTIC_KEYS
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
from ..detection.results import as_results
from ..detection.task import refuse_classifier_keys
from ..fonts import keyed
from ..image_mapper import ImageMapper, from_the_image
from ..mirror import propose_flip
from ..pictures import score_tables
from ..results import Results, Table, as_percent
from .segments import as_map, as_prediction, draw_segments, read_segments

# A prediction: each segment with its class and its mask.
Segments = list[Annotation]


def category_ids(segments: Sequence[Segment | Annotation]) -> list[int]:
    return [segment["category_id"] for segment in segments]


class SemanticMapper(ImageMapper):
    """Adds "sem_seg" to a training sample: each pixel's class, of shape (H, W)."""

    def targets(
        self,
        record: Record,
        transforms: T.TransformList,
        before: tuple[int, int],
        size: tuple[int, int],
    ) -> Sample:
        segment_map = read_segments(record, before)
        dtype = np.uint8 if segment_map.max() < 256 else np.float32
        moved = transforms.apply_segmentation(segment_map.astype(dtype))
        moved = moved * from_the_image(transforms, before)
        labels = [self.label_after(transforms, label) for label in category_ids(record["segments"])]
        return self.targets_of(record, torch.from_numpy(moved).long(), labels)

    def targets_of(self, record: Record, segment_map: torch.Tensor, labels: list[int]) -> Sample:
        """Returns the targets for a segment map (H, W) whose segments have these ``labels``."""
        return {
            "sem_seg": torch.tensor([self.cfg.MODEL.SEM_SEG_HEAD.IGNORE_VALUE, *labels])[
                segment_map
            ]
        }


class SemanticConfig(TaskConfig):
    def check(self, cfg: CfgNode) -> list[Proposal]:
        ignored = refuse_classifier_keys(cfg, self.task.model_name)
        require_registered(cfg, "MODEL.SEM_SEG_HEAD.NAME", SEM_SEG_HEADS_REGISTRY)
        neutral = {
            "TEST.AUG.ENABLED": False,
            "TEST.BOTH_SHAPES": False,
            "MODEL.KEYPOINT_ON": False,
            "INPUT.SCALE_JITTER": 0,
            "INPUT.TILE": 0,
            "DATASETS.HOLD_OUT": 0,
        }
        require_unset(cfg, neutral, self.task.model_name)
        return [ignored]

    def num_classes(self, cfg: CfgNode) -> tuple[str, int]:
        return "MODEL.SEM_SEG_HEAD.NUM_CLASSES", cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES

    def propose(
        self, cfg: CfgNode, training: Dataset | None, tested: Sequence[Dataset]
    ) -> list[Proposal]:
        proposals = [propose_value_range(cfg, training)]
        head = cfg.MODEL.SEM_SEG_HEAD
        if 0 <= head.IGNORE_VALUE < head.NUM_CLASSES:  # It would hide a class.
            values = {"MODEL.SEM_SEG_HEAD.IGNORE_VALUE": -1}
            proposals.append(
                Proposal(Rule.DERIVED, values, f"a head of {head.NUM_CLASSES} classes")
            )
        if training is not None:
            proposals.append(propose_flip(cfg, [cfg.MODEL.CLASS_NAMES]))
        return proposals

    def recorded_keys(self, cfg: CfgNode) -> tuple[str, ...]:
        return SEMANTIC_KEYS


class SemanticData(TaskData):
    kind = "segments"
    mapper = SemanticMapper

    def verify(self, dataset: Dataset) -> None:
        super().verify(dataset)
        labelled = {i: record for i, record in enumerate(dataset.records) if "segments" in record}
        outcomes = map_in_threads(_classes_in_mask, list(labelled.values()), "Checking masks")
        reasons = {}
        shown: set[int] = set()
        for index, outcome in zip(labelled, outcomes, strict=True):
            if isinstance(outcome, str):
                reasons[index] = outcome
            else:
                shown |= outcome
        dataset.set_aside(reasons)
        if len(shown) == 1:
            raise InputError(
                f"The masks of {dataset.source} show only one class. 255 means unlabelled, so a "
                "black and white mask needs the values 0 and 1."
            )

    def labels_of(self, record: Record) -> list[int]:
        return category_ids(record["segments"])


def _classes_in_mask(record: Record) -> set[int] | str:
    """Returns the reason instead if the mask is unreadable."""
    try:
        numbers = np.unique(read_segments(record))
    except UnreadableFile as error:
        return error.reason
    return {record["segments"][number - 1]["category_id"] for number in numbers if number}


class SemanticInference(TaskInference):
    def outputs(self, cfg: CfgNode, model: nn.Module, samples: list[Sample]) -> list[torch.Tensor]:
        """Returns each pixel's class, of shape (H, W)."""
        return [output["sem_seg"].argmax(dim=0).cpu() for output in model(samples)]

    def predict(self, cfg: CfgNode, model: nn.Module, samples: list[Sample]) -> list[Segments]:
        predictions = []
        for labels in self.outputs(cfg, model, samples):
            segments = [(label, label) for label in labels.unique().tolist()]
            predictions.append(as_prediction(labels.numpy(), segments))
        return predictions


class SemanticEvaluator(TaskEvaluator):
    predictions_file = "segments.json"
    entries = staticmethod(as_results)

    def score(self, cfg: CfgNode, dataset: Dataset, predictions: Sequence[Segments]) -> Results:
        unlabelled = len(dataset.classes)
        evaluation = SemanticEval(dataset.classes, ignore_index=unlabelled)
        for record, prediction in zip(dataset.records, predictions, strict=True):
            true = np.take([unlabelled, *self.task.data.labels_of(record)], read_segments(record))
            predicted = np.take([0, *category_ids(prediction)], as_map(prediction, true.shape))
            evaluation.update(true, predicted)
        confusion = evaluation.confusion()
        shares = mean_iou(confusion)
        # As in detectron2, a class that the data lacks has no score.
        ious = {
            f"IoU-{name}": 100 * iou if row.any() else None
            for name, iou, row in zip(dataset.classes, shares["IoU"], confusion, strict=True)
        }
        known = [iou for iou in ious.values() if iou is not None]
        mean = fmean(known) if known else None
        return {"sem_seg": {"mIoU": mean, "pACC": as_percent(shares["aAcc"]), **ious}}

    def tables(self, results: Results) -> list[Table]:
        return score_tables(results, {"sem_seg": "pixel"}, "IoU")


class SemanticVisualizer(TaskVisualizer):
    def summary(self, dataset: Dataset) -> list[Table]:
        rows = [[name, "thing" if name in dataset.things else "stuff"] for name in dataset.classes]
        return [Table(["class", "kind"], rows)]

    def draw_record(self, dataset: Dataset, record: Record) -> tuple[Image.Image, str]:
        segment_map = read_segments(record)
        labels = self.task.data.labels_of(record)
        return draw_segments(record, segment_map, labels, dataset.classes), record["name"]

    def draw_prediction(
        self, dataset: Dataset, record: Record, prediction: Segments, threshold: float
    ) -> tuple[Image.Image, str]:
        labels = category_ids(prediction)
        size = (1, 1)
        if prediction:
            size = prediction[0]["segmentation"]["size"]
        segment_map = as_map(prediction, size)
        names = keyed(dataset.classes)
        areas: Counter[str] = Counter()
        for number, label in enumerate(labels, 1):
            areas[names[label]] += (segment_map == number).sum()
        summary = ", ".join(
            f"{name} {area / segment_map.size:.0%}" for name, area in areas.most_common()
        )
        return draw_segments(record, segment_map, labels, dataset.classes), summary or "nothing"


@register_task
class SemanticSegmentation(Task):
    """One label for each pixel, scored by the mean IoU of the classes."""

    model_name = "semantic segmentation"
    default_config = "quick/semantic_fpn_gn.yaml"
    headlines: ClassVar = {"mIoU": ("sem_seg", "mIoU")}
    hub_pipeline = "image-segmentation"

    config_class = SemanticConfig
    data_class = SemanticData
    inference_class: ClassVar[type[TaskInference]] = SemanticInference
    evaluator_class = SemanticEvaluator
    visualizer_class = SemanticVisualizer

    def matches(self, cfg: CfgNode) -> bool:
        return is_a(cfg, SemanticSegmentor)
