"""Finding boxes and masks: the task of any model that no other task knows."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import ClassVar

from detectron2 import modeling
from detectron2.config import CfgNode
from detectron2.modeling import GeneralizedRCNN, RetinaNet
from detectron2.structures import Instances
from PIL import Image
from torch import nn

from ...config import Proposal, Rule, Values, default_config, get_value
from ...config.validate import ignored_by, require_registered, require_unset
from ...data.dataset import Dataset
from ...data.records import Annotation, Json, Record, Sample
from ...errors import InputError
from ...modeling import GNGeneralizedRCNN
from ...modeling.builders import is_a
from ...weights.provenance import DETECTOR_KEYS, MASK_KEYS, RETINANET_KEYS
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
from ..mirror import mirrored_labels, obstacles_to_flipping, propose_flip
from ..pictures import score_tables
from ..results import Results, Table
from .errors import explain_errors
from .inference import (
    FoundInstances,
    detect,
    warn_of_shrinking,
)
from .mapper import DetectionMapper
from .masks import with_pasted_masks
from .objects import count_classes, in_words, objects_among, one_for_each_box
from .pictures import draw_objects
from .recipe import detection_recipe
from .results import as_results, detections_of, read_results
from .scores import COCO_LIMIT, Detections, coco_scores, detection_limit
from .video import DetectionVideo

# The limits that crowded images need, for each of their detections.
_LIMITS_IN_TESTING = {
    "TEST.DETECTIONS_PER_IMAGE": 1,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 4,
    "MODEL.RPN.PRE_NMS_TOPK_TEST": 12,
    "MODEL.RETINANET.TOPK_CANDIDATES_TEST": 10,
}
_LIMITS_IN_TRAINING = {"MODEL.RPN.POST_NMS_TOPK_TRAIN": 4, "MODEL.RPN.PRE_NMS_TOPK_TRAIN": 12}
# An image is predicted again with higher limits if even its last detection scores this much.
_SURE = 0.5
_MOST_DETECTIONS = 6400
# With detectron2's range of 0.5 to 1.5, small models scored below their single size.
_AUGMENTED_SCALES = (0.75, 0.875, 1, 1.125, 1.25)


def refuse_classifier_keys(cfg: CfgNode, reader: str) -> Proposal:
    """Refuses the keys that only a classifier reads. Returns those that a user must not set."""
    neutral = {
        "MODEL.CLASSIFIER.INIT": "default",
        "MODEL.CLASSIFIER.LOSS": "log",
        "INPUT.SMALL_IMAGES": False,
    }
    require_unset(cfg, neutral, reader)
    return ignored_by(reader, "INPUT.CROP_SIZE", "INPUT.PCA_LIGHTING", "MODEL.MLP.")


def _predictor_section(cfg: CfgNode) -> str:
    return "RETINANET" if is_a(cfg, RetinaNet) else "ROI_HEADS"


def _limits_for(cfg: CfgNode, factors: Mapping[str, int], detections: int) -> Values:
    """Returns the limits that are too low for this many detections, with what they must be."""
    if detections <= COCO_LIMIT:
        return {}
    needed = {key: factor * detections for key, factor in factors.items()}
    return {key: value for key, value in needed.items() if get_value(cfg, key) < value}


def _propose_augmented_sizes(cfg: CfgNode) -> Proposal:
    """detectron2's sizes for test-time augmentation suit only its own test size."""
    stock = default_config()
    side = cfg.INPUT.MIN_SIZE_TEST or cfg.INPUT.TRAINED_SIDE or stock.INPUT.MIN_SIZE_TEST
    is_unset = tuple(cfg.TEST.AUG.MIN_SIZES) == stock.TEST.AUG.MIN_SIZES
    values = {}
    if cfg.TEST.AUG.ENABLED and is_unset and side != stock.INPUT.MIN_SIZE_TEST:
        values["TEST.AUG.MIN_SIZES"] = [round(scale * side) for scale in _AUGMENTED_SCALES]
    return Proposal(Rule.ADAPTED, values, note="Test-time augmentation follows the model's size")


class DetectionConfig(TaskConfig):
    recipe = staticmethod(detection_recipe)

    def check(self, cfg: CfgNode) -> list[Proposal]:
        ignored = refuse_classifier_keys(cfg, self.task.model_name)
        if is_a(cfg, RetinaNet):
            require_unset(cfg, {"MODEL.MASK_ON": False, "MODEL.KEYPOINT_ON": False}, "RetinaNet")
        if not is_a(cfg, GeneralizedRCNN):
            require_unset(cfg, {"TEST.AUG.ENABLED": False}, "a model that is no R-CNN")
        elif not cfg.MODEL.PYTHON_CONFIG:
            require_registered(cfg, "MODEL.ROI_HEADS.NAME", modeling.ROI_HEADS_REGISTRY)
            require_registered(cfg, "MODEL.ROI_MASK_HEAD.NAME", modeling.ROI_MASK_HEAD_REGISTRY)
            if cfg.MODEL.ROI_BOX_HEAD.NAME or cfg.MODEL.ROI_HEADS.NAME == "StandardROIHeads":
                require_registered(cfg, "MODEL.ROI_BOX_HEAD.NAME", modeling.ROI_BOX_HEAD_REGISTRY)
        return [ignored]

    def num_classes(self, cfg: CfgNode) -> tuple[str, int]:
        section = _predictor_section(cfg)
        return f"MODEL.{section}.NUM_CLASSES", cfg.MODEL[section].NUM_CLASSES

    def class_counts(self, cfg: CfgNode, classes: Sequence[str], data: Dataset | None) -> Values:
        """A user's own model may read either of detectron2's keys, or one in its own section."""
        unread = {"CLASSIFIER", "SEM_SEG_HEAD"}
        if is_a(cfg, GeneralizedRCNN) or is_a(cfg, RetinaNet):
            unread |= {"ROI_HEADS", "RETINANET"} - {_predictor_section(cfg)}
        return {
            f"MODEL.{name}.NUM_CLASSES": len(classes)
            for name, section in cfg.MODEL.items()
            if isinstance(section, CfgNode) and "NUM_CLASSES" in section and name not in unread
        }

    def propose(
        self, cfg: CfgNode, training: Dataset | None, tested: Sequence[Dataset]
    ) -> list[Proposal]:
        proposals = [
            self._propose_limits(cfg, training, tested),
            propose_value_range(cfg, training),
            _propose_augmented_sizes(cfg),
        ]
        classes = cfg.MODEL.CLASS_NAMES
        has_pairs = mirrored_labels(classes) != list(range(len(classes)))
        if cfg.TEST.AUG.ENABLED and (has_pairs or obstacles_to_flipping(classes, "horizontal")):
            # detectron2 would merge a left door with a right one.
            subject = "Test-time augmentation of classes that name a side"
            proposals.append(Proposal(Rule.DERIVED, {"TEST.AUG.FLIP": False}, subject))
        if training is None:
            return proposals

        sides = [min(r["height"], r["width"]) for r in training.records if "height" in r]
        derived = {"INPUT.TRAINED_SIDE": cfg.INPUT.TILE or round(median(sides or [0]))}
        masks = (item.get("segmentation") for item in training.objects() if not item["iscrowd"])
        if cfg.INPUT.CROP.ENABLED or any(isinstance(mask, dict) for mask in masks):
            derived["INPUT.MASK_FORMAT"] = "bitmask"
        flip = propose_flip(cfg, self.names_to_mirror(cfg, training))
        return [*proposals, flip, Proposal(Rule.DERIVED, derived, training.source)]

    def _propose_limits(
        self, cfg: CfgNode, training: Dataset | None, tested: Sequence[Dataset]
    ) -> Proposal:
        in_training = detection_limit(training.records if training else ())
        tested_records = (record for dataset in tested for record in dataset.records)
        in_testing = max(in_training, detection_limit(tested_records))
        # The proposals must not hold a higher limit of the user's down.
        if in_testing > COCO_LIMIT:
            in_testing = max(in_testing, cfg.TEST.DETECTIONS_PER_IMAGE)
        limits = _limits_for(cfg, _LIMITS_IN_TRAINING, in_training)
        limits |= _limits_for(cfg, _LIMITS_IN_TESTING, in_testing)
        note = f"Some images have more than {COCO_LIMIT} objects, so"
        return Proposal(Rule.ADAPTED, limits, note=note)

    def names_to_mirror(self, cfg: CfgNode, training: Dataset) -> list[Sequence[str]]:
        """Returns each list of names among which a flip may swap left and right."""
        return [cfg.MODEL.CLASS_NAMES]

    def recorded_keys(self, cfg: CfgNode) -> tuple[str, ...]:
        keys: tuple[str, ...] = DETECTOR_KEYS
        if cfg.MODEL.MASK_ON:
            keys += MASK_KEYS
        if is_a(cfg, RetinaNet):
            keys += RETINANET_KEYS
        return keys


class DetectionData(TaskData):
    kind = "coco"
    mapper = DetectionMapper

    def accept(self, cfg: CfgNode, dataset: Dataset) -> Dataset:
        self.require_labels(super().accept(cfg, dataset))
        if not cfg.MODEL.MASK_ON:
            return dataset
        if not dataset.has_masks():
            raise InputError(
                f"{dataset.source} has no masks. For boxes alone, add: MODEL.MASK_ON False"
            )
        all_masked = all("segmentation" in item or item["iscrowd"] for item in dataset.objects())
        if not all_masked and not is_a(cfg, GNGeneralizedRCNN):
            raise InputError(
                f"Some objects of {dataset.source} have no mask, and "
                f"{cfg.MODEL.META_ARCHITECTURE} would learn empty ones. Give them masks, or derive "
                "the model from GNGeneralizedRCNN."
            )
        return dataset

    def require_labels(self, dataset: Dataset) -> None:
        if not self.with_labels(dataset.records):
            raise InputError(
                f"{dataset.source} has no objects: its annotations are empty or only crowds."
            )

    def labels_of(self, record: Record) -> list[int]:
        return [item["category_id"] for item in record["annotations"]]

    def with_labels(self, records: list[Record]) -> list[Record]:
        return [r for r in records if not all(item["iscrowd"] for item in r["annotations"])]


class DetectionInference(TaskInference):
    warn_of_inputs = staticmethod(warn_of_shrinking)

    def takes_batches(self, model: nn.Module) -> bool:
        # In any other model, an image's result would depend on the rest of its batch.
        return isinstance(model, GNGeneralizedRCNN) and model.is_together

    def for_evaluators(self, cfg: CfgNode, model: nn.Module, samples: list[Sample]) -> list[Json]:
        return [{"instances": with_pasted_masks(own)} for own in detect(cfg, model, samples)]

    def outputs(self, cfg: CfgNode, model: nn.Module, samples: list[Sample]) -> list[Instances]:
        found = detect(cfg, model, samples)
        kept = [own[one_for_each_box(own.pred_boxes.tensor, own.scores)] for own in found]
        pasted = map(with_pasted_masks, kept)
        return [FoundInstances(own.image_size, **own.get_fields()) for own in pasted]

    def predict(self, cfg: CfgNode, model: nn.Module, samples: list[Sample]) -> list[Detections]:
        return list(map(detections_of, detect(cfg, model, samples)))

    def threshold_keys(self, cfg: CfgNode) -> tuple[str, ...]:
        return (f"MODEL.{_predictor_section(cfg)}.SCORE_THRESH_TEST",)

    def find_truncated(self, cfg: CfgNode, predictions: Sequence[Detections]) -> list[int]:
        tile = cfg.INPUT.TILE or float("inf")
        truncated = []
        for index, detections in enumerate(predictions):
            corners = (item["bbox"][:2] for item in detections if item["score"] >= _SURE)
            in_each_tile = Counter((x // tile, y // tile) for x, y in corners)
            if max(in_each_tile.values(), default=0) >= cfg.TEST.DETECTIONS_PER_IMAGE:
                truncated.append(index)
        return truncated

    def higher_limits(self, cfg: CfgNode) -> Proposal:
        limit = cfg.TEST.DETECTIONS_PER_IMAGE
        if limit >= _MOST_DETECTIONS:
            return super().higher_limits(cfg)
        limits = _limits_for(cfg, _LIMITS_IN_TESTING, 4 * max(limit, COCO_LIMIT))
        return Proposal(Rule.ADAPTED, limits)


class DetectionEvaluator(TaskEvaluator):
    predictions_file = "coco_results.json"
    entries = staticmethod(as_results)
    explain_errors = staticmethod(explain_errors)

    def score(self, cfg: CfgNode, dataset: Dataset, predictions: Sequence[Detections]) -> Results:
        kinds = ["bbox"]
        if cfg.MODEL.MASK_ON:
            kinds.append("segm")
        if cfg.MODEL.KEYPOINT_ON:
            kinds.append("keypoints")
        return coco_scores(dataset, predictions, kinds, cfg.TEST.KEYPOINT_OKS_SIGMAS)

    def tables(self, results: Results) -> list[Table]:
        return score_tables(results, {"bbox": "box", "segm": "mask", "keypoints": "keypoint"}, "AP")

    def as_labels(self, prediction: Detections, threshold: float) -> list[Annotation]:
        return objects_among(prediction, threshold)

    def score_file(self, dataset: Dataset, path: Path) -> Results:
        return coco_scores(dataset, *read_results(path, dataset))


class DetectionVisualizer(TaskVisualizer):
    def summary(self, dataset: Dataset) -> list[Table]:
        objects = dataset.objects()
        labels_of = self.task.data.labels_of
        columns = [
            count_classes(objects),
            count_classes(item for item in objects if "segmentation" in item),
            count_classes(item for item in objects if item["iscrowd"]),
            Counter(label for record in dataset.records for label in set(labels_of(record))),
        ]
        rows = []
        for label, name in enumerate(dataset.classes):
            rows.append([name, *(column[label] for column in columns)])
        return [Table(["class", "objects", "masks", "crowds", "images"], rows)]

    def draw_record(self, dataset: Dataset, record: Record) -> tuple[Image.Image, str]:
        return draw_objects(record, record["annotations"], dataset.classes), record["name"]

    def draw_prediction(
        self, dataset: Dataset, record: Record, prediction: Detections, threshold: float
    ) -> tuple[Image.Image, str]:
        objects = objects_among(prediction, threshold)
        summary = in_words(count_classes(objects), dataset.classes)
        picture = draw_objects(record, objects, dataset.classes)
        return picture, summary or f"nothing scores {threshold:g} or more"


@register_task
class Detection(Task):
    """Boxes, and masks if the model has them. They are scored by COCO's AP."""

    model_name = "a detector"
    default_config = "quick/mask_rcnn_gn.yaml"
    headlines: ClassVar = {"box AP": ("bbox", "AP"), "mask AP": ("segm", "AP")}
    hub_pipeline = "object-detection"

    config_class: ClassVar[type[TaskConfig]] = DetectionConfig
    data_class: ClassVar[type[TaskData]] = DetectionData
    inference_class = DetectionInference
    evaluator_class = DetectionEvaluator
    visualizer_class = DetectionVisualizer
    video_class = DetectionVideo

    def matches(self, cfg: CfgNode) -> bool:
        return True
