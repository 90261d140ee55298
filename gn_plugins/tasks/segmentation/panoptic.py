"""Panoptic segmentation, scored by the panoptic quality of Kirillov et al. (2019)."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.modeling import PanopticFPN
from detectron2.structures import BitMasks, Instances
from torch import nn

from ...config import Proposal, Values
from ...data.dataset import Dataset
from ...data.records import Json, Record, Sample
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
    category_ids,
    mean_of,
)

_THINGS = "MODEL.ROI_HEADS.NUM_CLASSES"


class PanopticMapper(SemanticMapper):
    """The semantic head has one class for all things, and then one for each kind of stuff."""

    def targets_of(self, record: Record, segment_map: torch.Tensor, labels: list[int]) -> Sample:
        num_things = self.cfg.MODEL.ROI_HEADS.NUM_CLASSES
        stuff_labels = [max(label - num_things + 1, 0) for label in labels]
        targets = super().targets_of(record, segment_map, stuff_labels)

        classes = torch.tensor(labels, dtype=torch.long)
        is_crowd = torch.tensor([own["iscrowd"] for own in record["segments"]], dtype=torch.bool)
        (objects,) = torch.where((classes < num_things) & ~is_crowd)
        masks = BitMasks(segment_map == objects[:, None, None] + 1)
        instances = Instances(
            segment_map.shape,
            gt_boxes=masks.get_bounding_boxes(),
            gt_classes=classes[objects],
            gt_masks=masks,
        )
        targets["instances"] = instances[masks.nonempty()]
        return targets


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
    mapper = PanopticMapper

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
    def score(self, cfg: CfgNode, dataset: Dataset, predictions: Sequence[Segments]) -> Results:
        tally = np.zeros((len(dataset.classes), 3))
        for record, prediction in zip(dataset.records, predictions, strict=True):
            _add_image(tally, record, prediction)
        pq, sq, rq = zip(*[_qualities(*row) for row in tally.tolist()], strict=True)
        things = cfg.MODEL.ROI_HEADS.NUM_CLASSES
        means = {"PQ": pq, "SQ": sq, "RQ": rq, "PQ_th": pq[:things], "PQ_st": pq[things:]}
        scores = {name: mean_of(own) for name, own in means.items()}
        scores |= {f"PQ-{name}": own for name, own in zip(dataset.classes, pq, strict=True)}
        return {"panoptic_seg": scores}

    def tables(self, results: Results) -> list[Table]:
        return score_tables(results, {"panoptic_seg": "panoptic"}, "PQ")


def _qualities(iou: float, matched: float, wrong: float) -> tuple[float | None, ...]:
    """Returns a class's PQ, SQ and RQ. It has none if it neither occurs nor is predicted."""
    counted = matched + wrong / 2
    if not counted:
        return None, None, None
    return 100 * iou / counted, 100 * iou / max(matched, 1), 100 * matched / counted


def _add_image(tally: np.ndarray, record: Record, prediction: Segments) -> None:
    """Adds an image to ``tally``, of shape (classes, 3).

    Its columns are the sum of the matches' IoUs, their number, and the missed and false segments.
    """
    shared = overlaps(record, prediction)
    true = np.array(category_ids(record["segments"]), int)
    predicted = np.array(category_ids(prediction), int)
    crowd = np.array([segment["iscrowd"] for segment in record["segments"]], bool)
    unlabelled = shared[0, 1:]
    both = shared[1:, 1:]
    true_area = shared[1:].sum(axis=1)
    predicted_area = shared[:, 1:].sum(axis=0)
    alike = true[:, None] == predicted
    iou = both / np.maximum(true_area[:, None] + predicted_area - both - unlabelled, 1)
    matches = alike & ~crowd[:, None] & (iou > 0.5)
    is_found = matches.any(axis=1)
    # A segment that lies mostly on unlabelled pixels, or on a crowd of its class, is not false.
    on_crowd = (both * (alike & crowd[:, None])).sum(axis=0)
    excused = unlabelled + on_crowd > predicted_area / 2
    iou_sum, matched, wrong = tally.T
    np.add.at(iou_sum, true, (iou * matches).sum(axis=1))
    np.add.at(matched, true, is_found)
    np.add.at(wrong, true, ~is_found & ~crowd & (true_area > 0))
    np.add.at(wrong, predicted, ~matches.any(axis=0) & ~excused)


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
