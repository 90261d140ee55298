"""Panoptic segmentation, scored by the panoptic quality of Kirillov et al. (2019)."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.modeling import PanopticFPN
from detectron2.structures import BitMasks, Instances
from torch import nn

from ...config import Proposal, Values
from ...data.dataset import Dataset
from ...data.records import Annotation, Json, Record, Sample
from ...errors import InputError
from ...modeling.builders import is_a
from ...weights.provenance import DETECTOR_KEYS, MASK_KEYS
from ..base import TaskInference, register_task
from ..pictures import score_tables
from ..results import Results, Table
from .segments import as_prediction, overlaps
from .semantic import (
    Segments,
    SemanticConfig,
    SemanticData,
    SemanticEvaluator,
    SemanticMapper,
    SemanticSegmentation,
    mean_of,
)

_THINGS = "MODEL.ROI_HEADS.NUM_CLASSES"


class PanopticMapper(SemanticMapper):
    """The semantic head has one class for all things, and then one for each kind of stuff."""

    def __init__(self, cfg: CfgNode, *args: Any) -> None:
        super().__init__(cfg, *args)
        self.things = cfg.MODEL.ROI_HEADS.NUM_CLASSES

    def targets_of(self, record: Record, places: torch.Tensor, labels: list[int]) -> Sample:
        own = [
            i
            for i, s in enumerate(record["segments"])
            if labels[i] < self.things and not s["iscrowd"]
        ]
        masks = BitMasks(places == torch.tensor(own, dtype=torch.long)[:, None, None] + 1)
        classes = torch.tensor([labels[index] for index in own], dtype=torch.long)
        instances = Instances(
            places.shape, gt_boxes=masks.get_bounding_boxes(), gt_classes=classes, gt_masks=masks
        )
        stuff = super().targets_of(
            record, places, [max(label - self.things + 1, 0) for label in labels]
        )
        return {"instances": instances[masks.nonempty()], "sem_seg": stuff["sem_seg"]}


class PanopticConfig(SemanticConfig):
    def check(self, cfg: CfgNode) -> list[Proposal]:
        if not cfg.MODEL.MASK_ON:
            raise InputError("Panoptic segmentation needs masks. Set MODEL.MASK_ON True.")
        return super().check(cfg)

    def num_classes(self, cfg: CfgNode) -> tuple[str, int]:
        return "", cfg.MODEL.ROI_HEADS.NUM_CLASSES + cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES - 1

    def class_counts(self, cfg: CfgNode, classes: Sequence[str], data: Dataset | None) -> Values:
        things = len(data.things) if data else cfg.MODEL.ROI_HEADS.NUM_CLASSES
        return {_THINGS: things, "MODEL.SEM_SEG_HEAD.NUM_CLASSES": len(classes) - things + 1}

    def recorded_keys(self, cfg: CfgNode) -> tuple[str, ...]:
        return (*super().recorded_keys(cfg), *DETECTOR_KEYS, *MASK_KEYS, _THINGS)


class PanopticData(SemanticData):
    mapper_class = PanopticMapper

    def accept(self, cfg: CfgNode, dataset: Dataset) -> Dataset:
        if not super().accept(cfg, dataset).things:
            raise InputError(
                f"{dataset.source} has no things. "
                'Give a COCO panoptic file, in which some have "isthing" 1.'
            )
        return dataset

    def require_fit(self, cfg: CfgNode, dataset: Dataset) -> None:
        things = cfg.MODEL.CLASS_NAMES[: cfg.MODEL.ROI_HEADS.NUM_CLASSES]
        if not set(dataset.things) <= set(things):
            raise InputError(
                f"{dataset.source} counts classes as things that the model takes for stuff."
            )


class PanopticInference(TaskInference):
    def outputs(
        self, cfg: CfgNode, model: nn.Module, samples: list[Sample]
    ) -> list[tuple[torch.Tensor, list[Json]]]:
        """Returns each pixel's segment id (H, W), and each segment's "id" and "category_id"."""
        outputs = []
        for output in model(samples):
            ids, segments = output["panoptic_seg"]
            for segment in segments:
                if not segment["isthing"]:  # Its class counts from 1, among the stuff alone.
                    segment["category_id"] += cfg.MODEL.ROI_HEADS.NUM_CLASSES - 1
            outputs.append((ids.cpu(), segments))
        return outputs

    def predict(self, cfg: CfgNode, model: nn.Module, samples: list[Sample]) -> list[Segments]:
        predictions = []
        for ids, segments in self.outputs(cfg, model, samples):
            labelled_ids = [(segment["id"], segment["category_id"]) for segment in segments]
            predictions.append(as_prediction(ids.numpy(), labelled_ids))
        return predictions


class PanopticEvaluator(SemanticEvaluator):
    def score(self, cfg: CfgNode, dataset: Dataset, predictions: Sequence[Any]) -> Results:
        tally, things = np.zeros((len(dataset.classes), 3)), cfg.MODEL.ROI_HEADS.NUM_CLASSES
        for record, prediction in zip(dataset.records, predictions, strict=True):
            _add_image(tally, record, prediction)
        pq, sq, rq = [], [], []
        for iou, matched, wrong in tally.tolist():
            counted = matched + wrong / 2
            pq.append(100 * iou / counted if counted else None)
            sq.append(100 * iou / max(matched, 1) if counted else None)
            rq.append(100 * matched / counted if counted else None)
        means = {"PQ": pq, "SQ": sq, "RQ": rq, "PQ_th": pq[:things], "PQ_st": pq[things:]}
        scores = {name: mean_of(own) for name, own in means.items()}
        scores |= {f"PQ-{name}": own for name, own in zip(dataset.classes, pq, strict=True)}
        return {"panoptic_seg": scores}

    def tables(self, results: Results) -> list[Table]:
        return score_tables(results, {"panoptic_seg": "panoptic"}, "PQ")


def _add_image(tally: np.ndarray, record: Record, prediction: Sequence[Annotation]) -> None:
    """For each class: the sum of its matches' IoUs, their number, and its missed and false segments."""
    shared = overlaps(record, prediction)
    true = np.array([segment["category_id"] for segment in record["segments"]], int)
    crowd = np.array([segment["iscrowd"] for segment in record["segments"]], bool)
    said = np.array([segment["category_id"] for segment in prediction], int)
    unlabelled, both, true_area, said_area = (
        shared[0, 1:],
        shared[1:, 1:],
        shared[1:].sum(axis=1),
        shared[:, 1:].sum(axis=0),
    )
    alike = true[:, None] == said
    iou = both / np.maximum(true_area[:, None] + said_area - both - unlabelled, 1)
    matches = alike & ~crowd[:, None] & (iou > 0.5)
    np.add.at(tally[:, 0], true, (iou * matches).sum(axis=1))
    np.add.at(tally[:, 1], true, matches.any(axis=1))
    np.add.at(tally[:, 2], true, ~matches.any(axis=1) & ~crowd & (true_area > 0))
    # A segment that lies mostly on unlabelled pixels, or on a crowd of its class, is not false.
    excused = unlabelled + (both * (alike & crowd[:, None])).sum(axis=0) > said_area / 2
    np.add.at(tally[:, 2], said, ~matches.any(axis=0) & ~excused)


@register_task
class PanopticSegmentation(SemanticSegmentation):
    """A class for each pixel, and an object for each pixel of a thing."""

    model_name = "panoptic segmentation"
    headlines: ClassVar = {"PQ": ("panoptic_seg", "PQ")}

    config_class = PanopticConfig
    data_class = PanopticData
    inference_class = PanopticInference
    evaluator_class = PanopticEvaluator

    def matches(self, cfg: CfgNode) -> bool:
        return is_a(cfg, PanopticFPN)
