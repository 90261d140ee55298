"""Panoptic segmentation, scored by the panoptic quality of Kirillov et al. (2019)."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.modeling import PanopticFPN
from detectron2.structures import BitMasks, Instances
from torch import nn

from ...config import Changes, Settings
from ...data.dataset import Dataset
from ...data.loaders import Mapper
from ...data.records import Annotation, Record, Sample
from ...errors import InputError
from ...modeling.builders import is_a
from ...weights.provenance import DETECTOR_KEYS, MASK_KEYS
from ..base import Table, register_task
from ..pictures import score_tables
from ..results import Results
from .segments import as_prediction, overlaps
from .semantic import SemanticMapper, SemanticSegmentation, mean_of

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


@register_task
class PanopticSegmentation(SemanticSegmentation):
    model_name = "panoptic segmentation"
    headlines: ClassVar = {"PQ": ("panoptic_seg", "PQ")}

    def matches(self, cfg: CfgNode) -> bool:
        return is_a(cfg, PanopticFPN)

    def check(self, settings: Settings) -> None:
        super().check(settings)
        if not settings["MODEL.MASK_ON"]:
            raise InputError("Panoptic segmentation needs masks. Set MODEL.MASK_ON True.")

    def count_in(self, cfg: CfgNode) -> tuple[str, int]:
        return "", cfg.MODEL.ROI_HEADS.NUM_CLASSES + cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES - 1

    def class_counts(
        self, settings: Settings, classes: Sequence[str], data: Dataset | None
    ) -> Changes:
        things = len(data.things) if data else settings[_THINGS]
        return {_THINGS: things, "MODEL.SEM_SEG_HEAD.NUM_CLASSES": len(classes) - things + 1}

    def recorded_keys(self, cfg: CfgNode) -> tuple[str, ...]:
        return (*super().recorded_keys(cfg), *DETECTOR_KEYS, *MASK_KEYS, _THINGS)

    def accept(self, cfg: CfgNode, dataset: Dataset) -> Dataset:
        if not super().accept(cfg, dataset).things:
            raise InputError(
                f'{dataset.source} has no things. Give a COCO panoptic file, in which some have "isthing" 1.'
            )
        return dataset

    def require_fit(self, cfg: CfgNode, dataset: Dataset) -> None:
        if not set(dataset.things) <= set(cfg.MODEL.CLASS_NAMES[: cfg.MODEL.ROI_HEADS.NUM_CLASSES]):
            raise InputError(
                f"{dataset.source} counts classes as things that the model takes for stuff."
            )

    def mapper(
        self,
        cfg: CfgNode,
        training: bool,
        extra: Sequence[Any] = (),
        instead: Sequence[Any] | None = None,
    ) -> Mapper:
        return PanopticMapper(cfg, training, extra, instead)

    def answer(self, cfg: CfgNode, model: nn.Module, samples: list[Sample]) -> list[Any]:
        """A map of segment ids, and for each segment its "id" and its "category_id" among all the classes."""
        first_stuff, answers = cfg.MODEL.ROI_HEADS.NUM_CLASSES - 1, []
        for ids, segments in (output["panoptic_seg"] for output in model(samples)):
            labels = [
                own["category_id"] + (0 if own["isthing"] else first_stuff) for own in segments
            ]
            answers.append(
                (
                    ids.cpu(),
                    [
                        own | {"category_id": label}
                        for own, label in zip(segments, labels, strict=True)
                    ],
                )
            )
        return answers

    def predict(self, cfg: CfgNode, model: nn.Module, samples: list[Sample]) -> list[Any]:
        answers = self.answer(cfg, model, samples)
        return [
            as_prediction(ids.numpy(), ((s["id"], s["category_id"]) for s in segments))
            for ids, segments in answers
        ]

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
