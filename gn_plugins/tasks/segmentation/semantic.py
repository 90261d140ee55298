"""Semantic segmentation, scored by the mean IoU of the classes."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import transforms as T
from detectron2.modeling import SEM_SEG_HEADS_REGISTRY, SemanticSegmentor
from PIL import Image
from torch import nn

from ...config import Changes, Settings
from ...config.validate import require_registered, require_unset
from ...data.dataset import Dataset
from ...data.loaders import Mapper
from ...data.records import Json, Record, Sample
from ...errors import InputError, UnreadableFile
from ...modeling.builders import is_a
from ...weights.provenance import SEMANTIC_KEYS
from ..base import Table, Task, register_task
from ..deep_images import follow_values
from ..detection.results import as_results
from ..detection.task import refuse_classifiers_keys
from ..fonts import keyed
from ..image_mapper import ImageMapper, from_the_image
from ..mirror import follow_sides
from ..pictures import score_tables
from ..results import Results
from .segments import as_map, as_prediction, draw_segments, overlaps, read_segments


class SemanticMapper(ImageMapper):
    def __init__(self, cfg: CfgNode, *args: Any) -> None:
        super().__init__(cfg, *args)
        self.ignored = cfg.MODEL.SEM_SEG_HEAD.IGNORE_VALUE

    def targets(
        self, record: Record, transforms: T.TransformList, before: tuple[int, int], size: tuple[int, int]
    ) -> Sample:
        places = read_segments(record, before)
        moved = transforms.apply_segmentation(places.astype(np.uint8 if places.max() < 256 else np.float32))
        labels = [self.label_after(transforms, segment["category_id"]) for segment in record["segments"]]
        return self.targets_of(
            record, torch.from_numpy(moved * from_the_image(transforms, before)).long(), labels
        )

    def targets_of(self, record: Record, places: torch.Tensor, labels: list[int]) -> Sample:
        return {"sem_seg": torch.tensor([self.ignored, *labels])[places]}


@register_task
class SemanticSegmentation(Task):
    kind = "segments"
    model_name = "semantic segmentation"
    default_config = "quick/semantic_fpn_gn.yaml"
    predictions_file = "segments.json"
    headlines: ClassVar = {"mIoU": ("sem_seg", "mIoU")}

    def matches(self, cfg: CfgNode) -> bool:
        return is_a(cfg, SemanticSegmentor)

    def check(self, settings: Settings) -> None:
        refuse_classifiers_keys(settings, self.model_name)
        require_registered(settings.cfg, "MODEL.SEM_SEG_HEAD.NAME", SEM_SEG_HEADS_REGISTRY)
        unset = {"TEST.AUG.ENABLED": False, "MODEL.KEYPOINT_ON": False, "INPUT.SCALE_JITTER": 0}
        unset["TEST.BOTH_SHAPES"] = False
        require_unset(settings.cfg, unset | {"INPUT.TILE": 0, "DATASETS.HOLD_OUT": 0}, self.model_name)

    def count_in(self, cfg: CfgNode) -> tuple[str, int]:
        return "MODEL.SEM_SEG_HEAD.NUM_CLASSES", cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES

    def class_counts(self, settings: Settings, classes: Sequence[str], data: Dataset | None) -> Changes:
        return {"MODEL.SEM_SEG_HEAD.NUM_CLASSES": len(classes)}

    def follow(self, settings: Settings, training: Dataset | None, tested: Sequence[Dataset]) -> Changes:
        changes = follow_values(settings, training, tested)
        if 0 <= settings["MODEL.SEM_SEG_HEAD.IGNORE_VALUE"] < settings["MODEL.SEM_SEG_HEAD.NUM_CLASSES"]:
            changes["MODEL.SEM_SEG_HEAD.IGNORE_VALUE"] = -1  # It would hide a class.
        return changes | (follow_sides(settings, [settings["MODEL.CLASS_NAMES"]]) if training else {})

    def recorded_keys(self, cfg: CfgNode) -> tuple[str, ...]:
        return SEMANTIC_KEYS

    def verify(self, dataset: Dataset) -> None:
        def classes_in(record: Record) -> set[int] | str:
            try:
                places = np.unique(read_segments(record, (record["height"], record["width"])))
            except UnreadableFile as error:
                return error.reason
            return {record["segments"][place - 1]["category_id"] for place in places if place}

        super().verify(dataset)
        with ThreadPoolExecutor() as pool:
            found = list(pool.map(classes_in, [r for r in dataset.records if "segments" in r]))
        dataset.set_aside({index: own for index, own in enumerate(found) if isinstance(own, str)})
        if len(set().union(*(own for own in found if not isinstance(own, str)))) == 1:
            raise InputError(
                f"The masks of {dataset.source} show only one class. 255 means unlabelled, so a black "
                "and white mask needs the values 0 and 1."
            )

    def labels_of(self, record: Record) -> list[int]:
        return [segment["category_id"] for segment in record["segments"]]

    def mapper(
        self, cfg: CfgNode, training: bool, extra: Sequence[Any] = (), instead: Sequence[Any] | None = None
    ) -> Mapper:
        return SemanticMapper(cfg, training, extra, instead)

    def answer(self, cfg: CfgNode, model: nn.Module, samples: list[Sample]) -> list[Any]:
        return [output["sem_seg"].argmax(dim=0).cpu() for output in model(samples)]

    def predict(self, cfg: CfgNode, model: nn.Module, samples: list[Sample]) -> list[Any]:
        maps = (labels.numpy() for labels in self.answer(cfg, model, samples))
        return [as_prediction(own, ((label, label) for label in np.unique(own).tolist())) for own in maps]

    def score(self, cfg: CfgNode, dataset: Dataset, predictions: Sequence[Any]) -> Results:
        confusion = np.zeros((len(dataset.classes),) * 2, np.int64)
        for record, prediction in zip(dataset.records, predictions, strict=True):
            said = [segment["category_id"] for segment in prediction]
            np.add.at(confusion, np.ix_(self.labels_of(record), said), overlaps(record, prediction)[1:, 1:])
        right, true = confusion.diagonal(), confusion.sum(axis=1)
        union = true + confusion.sum(axis=0) - right
        # As in detectron2, a class that the data lacks has no score.
        ious = {
            f"IoU-{name}": float(100 * right[i] / union[i]) if true[i] else None
            for i, name in enumerate(dataset.classes)
        }
        scores = {"mIoU": mean_of(ious.values()), "pACC": float(100 * right.sum() / max(int(true.sum()), 1))}
        return {"sem_seg": scores | ious}

    def entries(self, dataset: Dataset, predictions: Sequence[Any]) -> list[Json]:
        return as_results(dataset, predictions)

    def tables(self, results: Results) -> list[Table]:
        return score_tables(results, {"sem_seg": "pixel"}, "IoU")

    def summary(self, dataset: Dataset) -> list[Table]:
        return [
            Table(
                ["class", "kind"],
                [[name, "thing" if name in dataset.things else "stuff"] for name in dataset.classes],
            )
        ]

    def draw_record(self, dataset: Dataset, record: Record) -> tuple[Image.Image, str]:
        places = read_segments(record, (record["height"], record["width"]))
        return draw_segments(record, places, self.labels_of(record), dataset.classes), record["name"]

    def draw_prediction(
        self, dataset: Dataset, record: Record, prediction: Any, threshold: float
    ) -> tuple[Image.Image, str]:
        labels, names = [segment["category_id"] for segment in prediction], keyed(dataset.classes)
        places = as_map(prediction, tuple(prediction[0]["segmentation"]["size"]) if prediction else (1, 1))
        shares: Counter[str] = Counter()
        for place, label in enumerate(labels, 1):
            shares[names[label]] += int((places == place).sum())
        summary = ", ".join(f"{name} {count / places.size:.0%}" for name, count in shares.most_common())
        return draw_segments(record, places, labels, dataset.classes), summary or "nothing"


def mean_of(scores: Any) -> float | None:
    known = [score for score in scores if score is not None]
    return float(np.mean(known)) if known else None
