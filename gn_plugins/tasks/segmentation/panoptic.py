"""Panoptic segmentation, scored by the panoptic quality of Kirillov et al. (2019)."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from detectron2.config import CfgNode
from detectron2.modeling import PanopticFPN
from detectron2.structures import BitMasks, Instances
from hotcoco import COCO
from hotcoco.panoptic import PanopticEval
from torch import nn

from ...config import Proposal, Values
from ...data.dataset import Dataset
from ...data.records import Json, Record, Sample
from ...errors import InputError
from ...modeling.builders import is_a
from ...weights.provenance import DETECTOR_KEYS, MASK_KEYS
from ..base import TaskInference, register_task
from ..detection.masks import encode_mask
from ..pictures import score_tables
from ..results import Results, Table, as_percent
from .segments import as_prediction, read_segments
from .semantic import (
    Segments,
    SemanticConfig,
    SemanticData,
    SemanticEvaluator,
    SemanticMapper,
    SemanticSegmentation,
)

_THINGS = "MODEL.ROI_HEADS.NUM_CLASSES"
# Where hotcoco has each score.
_SCORES = {
    "PQ": ("All", "pq"),
    "SQ": ("All", "sq"),
    "RQ": ("All", "rq"),
    "PQ_th": ("Things", "pq"),
    "PQ_st": ("Stuff", "pq"),
}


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
        shares = _evaluate(dataset, predictions, cfg.MODEL.ROI_HEADS.NUM_CLASSES)
        scores = {name: as_percent(shares[group][key]) for name, (group, key) in _SCORES.items()}
        for label, name in enumerate(dataset.classes):
            scores[f"PQ-{name}"] = as_percent(shares["per_class"][label]["pq"])
        return {"panoptic_seg": scores}

    def tables(self, results: Results) -> list[Table]:
        return score_tables(results, {"panoptic_seg": "panoptic"}, "PQ")


def _evaluate(dataset: Dataset, predictions: Sequence[Segments], num_things: int) -> Json:
    """Returns hotcoco's results, which are those of COCO's panopticapi."""
    images = []
    truths: list[Json] = []
    found = []
    for image, (record, prediction) in enumerate(zip(dataset.records, predictions, strict=True)):
        images.append({"id": image, "height": record["height"], "width": record["width"]})
        found += [{**segment, "image_id": image} for segment in prediction]
        segment_map = read_segments(record)
        for number, segment in enumerate(record["segments"], 1):
            mask = segment_map == number
            if mask.any():
                place = {"id": len(truths) + 1, "image_id": image}
                truths.append({**segment, **place, "segmentation": encode_mask(mask)})
    categories = [
        {"id": label, "name": name, "isthing": label < num_things}
        for label, name in enumerate(dataset.classes)
    ]
    coco = COCO({"images": images, "categories": categories, "annotations": truths})
    evaluation = PanopticEval(coco, coco.load_res(found))
    evaluation.evaluate()
    return evaluation.results()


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
