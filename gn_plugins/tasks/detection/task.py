"""Finding boxes and masks: the task of any model that no other task knows."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any, ClassVar

from detectron2 import modeling
from detectron2.config import CfgNode
from detectron2.modeling import GeneralizedRCNN, RetinaNet, detector_postprocess
from PIL import Image
from torch import nn

from ...config import Changes, Settings
from ...config.validate import refuse_ignored, require_registered, require_unset
from ...data.dataset import Dataset
from ...data.loaders import Mapper
from ...data.records import Annotation, Json, Record, Sample
from ...errors import InputError
from ...modeling import GNGeneralizedRCNN
from ...modeling.builders import is_a
from ...weights.provenance import DETECTOR_KEYS, MASK_KEYS, RETINANET_KEYS
from ..base import Table, Task, register_task
from ..deep_images import follow_values
from ..fonts import keyed
from ..mirror import follow_sides, mirrored_labels, obstacles_to_flipping
from ..pictures import score_tables
from ..recipe import Hardware, Recipe
from ..results import Results
from .inference import (
    FoundInstances,
    annotate_video,
    keeps_masks_small,
    small_detections,
    warn_of_shrinking,
    whole_detections,
)
from .limits import beyond_the_limit, follow_crowding
from .mapper import DetectionMapper
from .pictures import draw_objects, worth_drawing
from .recipe import detection_recipe
from .results import as_results, detections_of
from .scores import Detections, coco_scores


def refuse_classifiers_keys(settings: Settings, reader: str) -> None:
    unset = {"MODEL.CLASSIFIER.INIT": "default", "MODEL.CLASSIFIER.LOSS": "log"}
    require_unset(settings.cfg, unset | {"INPUT.SMALL_IMAGES": False}, reader)
    refuse_ignored(settings, reader, ("INPUT.CROP_SIZE", "INPUT.PCA_LIGHTING", "MODEL.MLP."))


@register_task
class Detection(Task):
    kind = "coco"
    model_name = "a detector"
    default_config = "quick/mask_rcnn_gn.yaml"
    predictions_file = "coco_results.json"
    headlines: ClassVar = {"box AP": ("bbox", "AP"), "mask AP": ("segm", "AP")}

    video_outputs = ("_pred.mp4", "_pred.jsonl")

    def matches(self, cfg: CfgNode) -> bool:
        return True

    def check(self, settings: Settings) -> None:
        cfg = settings.cfg
        refuse_classifiers_keys(settings, self.model_name)
        if is_a(cfg, RetinaNet):
            require_unset(cfg, {"MODEL.MASK_ON": False, "MODEL.KEYPOINT_ON": False}, "RetinaNet")
        if not is_a(cfg, GeneralizedRCNN):
            require_unset(cfg, {"TEST.AUG.ENABLED": False}, "a model that is no R-CNN")
        elif settings.lazy is None:
            require_registered(cfg, "MODEL.ROI_HEADS.NAME", modeling.ROI_HEADS_REGISTRY)
            require_registered(cfg, "MODEL.ROI_MASK_HEAD.NAME", modeling.ROI_MASK_HEAD_REGISTRY)
            if cfg.MODEL.ROI_BOX_HEAD.NAME or cfg.MODEL.ROI_HEADS.NAME == "StandardROIHeads":
                require_registered(cfg, "MODEL.ROI_BOX_HEAD.NAME", modeling.ROI_BOX_HEAD_REGISTRY)

    def count_in(self, cfg: CfgNode) -> tuple[str, int]:
        part = "RETINANET" if is_a(cfg, RetinaNet) else "ROI_HEADS"
        return f"MODEL.{part}.NUM_CLASSES", cfg.MODEL[part].NUM_CLASSES

    def class_counts(
        self, settings: Settings, classes: Sequence[str], data: Dataset | None
    ) -> Changes:
        """A user's own model may read either key, or one of its own whose name ends alike."""
        own = [
            f"MODEL.{name}.NUM_CLASSES"
            for name, part in settings.cfg.MODEL.items()
            if isinstance(part, CfgNode)
            and "NUM_CLASSES" in part
            and name not in ("CLASSIFIER", "SEM_SEG_HEAD")
        ]
        stock = ("MODEL.ROI_HEADS.NUM_CLASSES", "MODEL.RETINANET.NUM_CLASSES")
        known = is_a(settings.cfg, GeneralizedRCNN) or is_a(settings.cfg, RetinaNet)
        keys = [
            key
            for key in own
            if not known or key not in stock or key == self.count_in(settings.cfg)[0]
        ]
        return dict.fromkeys(keys, len(classes))

    def follow(
        self, settings: Settings, training: Dataset | None, tested: Sequence[Dataset]
    ) -> Changes:
        changes = follow_crowding(settings, training, tested) | follow_values(
            settings, training, tested
        )
        classes = settings["MODEL.CLASS_NAMES"]
        sided = mirrored_labels(classes) != [*range(len(classes))] or obstacles_to_flipping(
            classes, "horizontal"
        )
        if (
            sided and settings["TEST.AUG.ENABLED"]
        ):  # detectron2 would merge a left door with a right one.
            changes["TEST.AUG.FLIP"] = False
        if training is not None:
            changes |= follow_sides(settings, self.sided_names(settings, training))
            sides = [min(r["height"], r["width"]) for r in training.records if "height" in r]
            changes["INPUT.TRAINED_SIDE"] = settings["INPUT.TILE"] or round(median(sides or [0]))
            masks = (item.get("segmentation") for item in training.objects() if not item["iscrowd"])
            if settings["INPUT.CROP.ENABLED"] or any(isinstance(mask, dict) for mask in masks):
                changes["INPUT.MASK_FORMAT"] = "bitmask"
        return changes

    def sided_names(self, settings: Settings, training: Dataset) -> list[Sequence[str]]:
        return [settings["MODEL.CLASS_NAMES"]]

    def recipe(self, data: Dataset, hardware: Hardware) -> Recipe:
        return detection_recipe(data, hardware)

    def full_load(self, cfg: CfgNode) -> Changes:
        """The heads' work grows with the number of regions that match an object."""
        lone = (
            cfg.MODEL.ROI_HEADS.NAME != "CascadeROIHeads"
            and len(cfg.MODEL.ROI_HEADS.IOU_THRESHOLDS) == 1
        )
        return {"MODEL.ROI_HEADS.IOU_THRESHOLDS": [0.01]} if lone else {}

    def recorded_keys(self, cfg: CfgNode) -> tuple[str, ...]:
        return DETECTOR_KEYS + MASK_KEYS * cfg.MODEL.MASK_ON + RETINANET_KEYS * is_a(cfg, RetinaNet)

    def accept(self, cfg: CfgNode, dataset: Dataset) -> Dataset:
        self.require_labels(super().accept(cfg, dataset))
        if cfg.MODEL.MASK_ON and not dataset.has_masks():
            raise InputError(
                f"{dataset.source} has no masks. For boxes alone, add: MODEL.MASK_ON False"
            )
        bare = cfg.MODEL.MASK_ON and any(
            "segmentation" not in o and not o["iscrowd"] for o in dataset.objects()
        )
        if bare and not is_a(cfg, GNGeneralizedRCNN):
            raise InputError(
                f"Some objects of {dataset.source} have no mask, and {cfg.MODEL.META_ARCHITECTURE} "
                "would learn empty ones. Give them masks, or derive the model from GNGeneralizedRCNN."
            )
        return dataset

    def require_labels(self, dataset: Dataset) -> None:
        if not self.learnable(dataset.records):
            raise InputError(
                f"{dataset.source} has no objects: its annotations are empty or only crowds."
            )

    def learnable(self, records: list[Record]) -> list[Record]:
        return [
            record
            for record in records
            if not all(item["iscrowd"] for item in record["annotations"])
        ]

    def labels_of(self, record: Record) -> list[int]:
        return [item["category_id"] for item in record["annotations"]]

    def mapper(
        self,
        cfg: CfgNode,
        training: bool,
        extra: Sequence[Any] = (),
        instead: Sequence[Any] | None = None,
    ) -> Mapper:
        return DetectionMapper(cfg, training, extra, instead)

    def batches_in_testing(self, model: nn.Module) -> bool:
        return (
            isinstance(model, GNGeneralizedRCNN) and model.is_together
        )  # Others mind their batch-mates.

    def answer(self, cfg: CfgNode, model: nn.Module, samples: list[Sample]) -> list[Any]:
        if cfg.INPUT.TILE:
            found = [
                detector_postprocess(own, *own.image_size)
                for own in small_detections(cfg, model, samples)
            ]
        else:
            found = whole_detections(cfg, model, samples)
        return [FoundInstances(own.image_size, **own.get_fields()) for own in found]

    def predict(self, cfg: CfgNode, model: Any, samples: list[Sample]) -> list[Detections]:
        if not cfg.INPUT.TILE and not keeps_masks_small(cfg, model):
            return [detections_of(own, None) for own in self.answer(cfg, model, samples)]
        found = zip(small_detections(cfg, model, samples), samples, strict=True)
        return [detections_of(own, (sample["height"], sample["width"])) for own, sample in found]

    def threshold_keys(self, cfg: CfgNode) -> tuple[str, ...]:
        return (f"MODEL.{'RETINANET' if is_a(cfg, RetinaNet) else 'ROI_HEADS'}.SCORE_THRESH_TEST",)

    def warn_of(self, cfg: CfgNode, records: Sequence[Record]) -> bool:
        return warn_of_shrinking(cfg, records)

    def watch(
        self, cfg: CfgNode, model: nn.Module, path: str, outputs: Sequence[Path], threshold: float
    ) -> str:
        return annotate_video(self, cfg, model, path, outputs, threshold)

    def as_labels(self, prediction: Any, threshold: float) -> list[Annotation]:
        return worth_drawing(prediction, threshold)

    def second_try(
        self, settings: Settings, dataset: Dataset, predictions: Sequence[Any]
    ) -> tuple[list[int], Changes]:
        return beyond_the_limit(settings, dataset, predictions)

    def score(self, cfg: CfgNode, dataset: Dataset, predictions: Sequence[Any]) -> Results:
        kinds = ["bbox", *["segm"] * cfg.MODEL.MASK_ON, *["keypoints"] * cfg.MODEL.KEYPOINT_ON]
        return coco_scores(dataset, predictions, kinds, cfg.TEST.KEYPOINT_OKS_SIGMAS)

    def entries(self, dataset: Dataset, predictions: Sequence[Any]) -> list[Json]:
        return as_results(dataset, predictions)

    def tables(self, results: Results) -> list[Table]:
        return score_tables(results, {"bbox": "box", "segm": "mask", "keypoints": "keypoint"}, "AP")

    def summary(self, dataset: Dataset) -> list[Table]:
        objects = dataset.objects()
        counts = [
            Counter(item["category_id"] for item in objects),
            Counter(item["category_id"] for item in objects if "segmentation" in item),
            Counter(item["category_id"] for item in objects if item["iscrowd"]),
            Counter(label for record in dataset.records for label in set(self.labels_of(record))),
        ]
        rows = [
            [name, *(own[label] for own in counts)] for label, name in enumerate(dataset.classes)
        ]
        return [Table(["class", "objects", "masks", "crowds", "images"], rows)]

    def draw_record(self, dataset: Dataset, record: Record) -> tuple[Image.Image, str]:
        return draw_objects(record, record["annotations"], dataset.classes), record["name"]

    def draw_prediction(
        self, dataset: Dataset, record: Record, prediction: Any, threshold: float
    ) -> tuple[Image.Image, str]:
        objects, names = worth_drawing(prediction, threshold), keyed(dataset.classes)
        counts = Counter(names[item["category_id"]] for item in objects)
        summary = ", ".join(f"{count} {name}" for name, count in counts.most_common())
        return draw_objects(
            record, objects, dataset.classes
        ), summary or f"nothing scores {threshold:g} or more"
