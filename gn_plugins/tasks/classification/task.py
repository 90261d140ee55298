"""Classifying images, videos and vectors."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from detectron2.config import CfgNode
from PIL import Image, ImageOps
from torch import nn

from ...config import Changes, Settings
from ...config.schedule import recipe_micro_batch
from ...config.validate import refuse_ignored, require_unset
from ...data.dataset import Dataset
from ...data.image import read_picture
from ...data.loaders import Mapper
from ...data.media import VIDEO_SUFFIXES
from ...data.records import Json, Record, Sample
from ...data.video.clips import probe_video
from ...errors import Diverged, InputError
from ...modeling import Classifier
from ...modeling.backbones.mlp import MLP_DEFAULTS
from ...modeling.backbones.traits import traits_of
from ...modeling.builders import is_a
from ...weights.convert.samples import Forward
from ...weights.provenance import IMAGE_KEYS, RESNET_KEYS, STEM_TIME_STRIDE, VIDEO_KEYS
from ..base import Table, Task, register_task
from ..deep_images import follow_values
from ..fonts import keyed, lettering
from ..mirror import follow_sides
from ..pictures import MOST_CLASSES_SHOWN, draw_strip, with_caption
from ..recipe import Hardware, Recipe
from ..results import Results
from .arrays import as_pictures, follow_vectors, require_same_vectors, without_augmentation
from .mappers import ImageMapper, VectorMapper, VideoMapper
from .recipes import image_recipe, video_recipe
from .scores import as_predictions, classification_scores, top_classes
from .timeline import write_timeline

_OF_DETECTORS = (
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
_NO_COLOR_CHANGES = {"INPUT.COLOR_JITTER": 0, "INPUT.PCA_LIGHTING": 0}
_VIEWS_TO_CALIBRATE, _IMAGES_AT_A_TIME = 5, 8
# In windows. A longer video is likely to show more than one action.
_LONG_VIDEO = 6
_NO_MLP = {f"MODEL.MLP.{name}": value for name, value in MLP_DEFAULTS.items()}


@register_task
class ImageClassification(Task):
    kind = "image"
    model_name = "an image classifier"
    default_config = "quick/resnet_gn.yaml"
    predictions_file = "predictions.json"
    headlines: ClassVar = {"top-1": ("classification", "top1"), "top-5": ("classification", "top5")}
    decodes_first = sizes_vary = False
    mapper_class: ClassVar[Any] = ImageMapper

    def matches(self, cfg: CfgNode) -> bool:
        return is_a(cfg, Classifier) and traits_of(cfg).input == self.kind

    def check(self, settings: Settings) -> None:
        refuse_ignored(settings, self.model_name, (*_OF_DETECTORS, "INPUT.MIN_SIZE_TRAIN"))
        require_unset(settings.cfg, _NO_MLP, settings["MODEL.BACKBONE.NAME"])
        if settings["INPUT.SMALL_IMAGES"]:
            require_unset(settings.cfg, _NO_COLOR_CHANGES, "a model with INPUT.SMALL_IMAGES")

    def count_in(self, cfg: CfgNode) -> tuple[str, int]:
        return "MODEL.CLASSIFIER.NUM_CLASSES", cfg.MODEL.CLASSIFIER.NUM_CLASSES

    def class_counts(self, settings: Settings, classes: Sequence[str], data: Dataset | None) -> Changes:
        return {"MODEL.CLASSIFIER.NUM_CLASSES": len(classes)}

    def follow(self, settings: Settings, training: Dataset | None, tested: Sequence[Dataset]) -> Changes:
        return follow_values(settings, training, tested) | self._augmentation(settings, training)

    def _augmentation(self, settings: Settings, training: Dataset | None) -> Changes:
        if training is None:
            return {}
        if training.in_memory:
            return without_augmentation(settings, training)
        return follow_sides(settings, [settings["MODEL.CLASS_NAMES"]])

    def recipe(self, data: Dataset, hardware: Hardware) -> Recipe:
        return image_recipe(data, hardware)

    def recorded_keys(self, cfg: CfgNode) -> tuple[str, ...]:
        return (traits_of(cfg).shape_keys or RESNET_KEYS) + IMAGE_KEYS

    def accept(self, cfg: CfgNode, dataset: Dataset) -> Dataset:
        return super().accept(cfg, self._fitted(dataset))

    def accept_unlabelled(self, dataset: Dataset) -> Dataset:
        dataset = self._fitted(dataset)
        return dataset if dataset.kind == self.kind else super().accept_unlabelled(dataset)

    def _fitted(self, dataset: Dataset) -> Dataset:
        return as_pictures(dataset) if dataset.kind == "vector" else dataset

    def mapper(
        self, cfg: CfgNode, training: bool, extra: Sequence[Any] = (), instead: Sequence[Any] | None = None
    ) -> Mapper:
        mapper = self.mapper_class(cfg, training)
        return _Augmented(mapper, [*(instead or ()), *extra]) if extra or instead else mapper

    def batches_in_testing(self, model: nn.Module) -> bool:
        return True

    def answer(self, cfg: CfgNode, model: nn.Module, samples: list[Sample]) -> list[Any]:
        """Each sample's softmax, averaged over its views."""
        views, size = (
            [{"image": view} for sample in samples for view in sample["views"]],
            recipe_micro_batch(cfg),
        )
        probabilities = torch.cat(
            [model(views[start : start + size]) for start in range(0, len(views), size)]
        )
        return list(probabilities.unflatten(0, (len(samples), -1)).mean(dim=1).cpu())

    def calibration(self, samples: list[Sample]) -> tuple[list[Any], Forward | None]:
        """The logits, since probabilities hide the errors of all but the likeliest classes."""
        views = [
            sample["views"][:: math.ceil(len(sample["views"]) / _VIEWS_TO_CALIBRATE)] for sample in samples
        ]
        size = min(_IMAGES_AT_A_TIME, math.ceil(len(views) / 10)) if self.kind != "video" else 1
        batches = [torch.cat(views[start : start + size]) for start in range(0, len(views), size)]
        return batches, _logits

    def predict(self, cfg: CfgNode, model: nn.Module, samples: list[Sample]) -> list[np.ndarray]:
        return [row.numpy() for row in self.answer(cfg, model, samples)]

    def score(self, cfg: CfgNode, dataset: Dataset, predictions: Sequence[Any]) -> Results:
        return {"classification": classification_scores(dataset, _finite(dataset, predictions))}

    def entries(self, dataset: Dataset, predictions: Sequence[Any]) -> list[Json]:
        return as_predictions(dataset, _finite(dataset, predictions))

    def tables(self, results: Results) -> list[Table]:
        own = results["classification"]
        row = ["all", own["top1"], own["top5"], own["listed"], own["scored"], len(own["failed"])]
        per_class = Table(["class", "top-1"], [list(pair) for pair in own["per_class"].items()])
        tables = [Table(["", "top-1", "top-5", "listed", "scored", "failed"], [row])]
        return tables + [per_class] * (0 < len(per_class.rows) <= MOST_CLASSES_SHOWN)

    def summary(self, dataset: Dataset) -> list[Table]:
        counts = Counter(record["label"] for record in dataset.records)
        labels = sorted(counts) if dataset.numbered else range(len(dataset.classes))
        return (
            [Table(["class", f"{self.kind}s"], [[dataset.classes[i], counts[i]] for i in labels])]
            if counts
            else []
        )

    def draw_record(self, dataset: Dataset, record: Record) -> tuple[Image.Image, str]:
        name = lettering(tuple(dataset.classes)).shown[record["label"]]
        return self._picture(record["file_name"], brief=True), f"{name}: {record['name']}"

    def draw_prediction(
        self, dataset: Dataset, record: Record, prediction: Any, threshold: float
    ) -> tuple[Image.Image, str]:
        summary, caption = (
            ", ".join(f"{top['class']} {top['score']:.0%}" for top in top_classes(prediction, names))
            for names in (keyed(dataset.classes), lettering(tuple(dataset.classes)).shown)
        )
        return with_caption(self._picture(record["file_name"], brief=False), caption), summary

    def _picture(self, path: str, brief: bool) -> Image.Image:
        return ImageOps.contain(read_picture(path), (640, 640))


@register_task
class VideoClassification(ImageClassification):
    kind = "video"
    model_name = "a video classifier"
    default_config = "quick/i3d_gn.yaml"
    files_name = "videos"
    suffixes = VIDEO_SUFFIXES
    mapper_class = VideoMapper
    video_outputs = ("_timeline.json", "_timeline.png")

    def check(self, settings: Settings) -> None:
        cfg, resnet = settings.cfg, settings["MODEL.RESNETS"]
        refuse_ignored(settings, self.model_name, (*_OF_DETECTORS, *_NO_COLOR_CHANGES, "INPUT.VALUE_RANGE"))
        require_unset(cfg, _NO_MLP | {"INPUT.SMALL_IMAGES": False}, self.model_name)
        if min(cfg.INPUT.MIN_SIZE_TRAIN) < cfg.INPUT.CROP_SIZE:
            raise InputError(
                f"INPUT.CROP_SIZE {cfg.INPUT.CROP_SIZE} does not fit in "
                f"INPUT.MIN_SIZE_TRAIN {cfg.INPUT.MIN_SIZE_TRAIN}."
            )
        if cfg.MODEL.BACKBONE.NAME == "build_i3d_backbone":
            widths = {
                "WIDTH_PER_GROUP": resnet.STEM_OUT_CHANNELS,
                "RES2_OUT_CHANNELS": 4 * resnet.STEM_OUT_CHANNELS,
            }
            unread = [
                "NUM_GROUPS",
                "RES5_",
                "DEFORM_",
                *(name for name in widths if resnet[name] != widths[name]),
            ]
            refuse_ignored(
                settings,
                "I3D, which derives its widths from its stem",
                tuple(f"MODEL.RESNETS.{name}" for name in unread),
            )

    def follow(self, settings: Settings, training: Dataset | None, tested: Sequence[Dataset]) -> Changes:
        return self._augmentation(settings, training)

    def recipe(self, data: Dataset, hardware: Hardware) -> Recipe:
        return video_recipe(data, hardware)

    def recorded_keys(self, cfg: CfgNode) -> tuple[str, ...]:
        return (*VIDEO_KEYS, STEM_TIME_STRIDE)

    def accept_unlabelled(self, dataset: Dataset) -> Dataset:
        if (dataset := self._fitted(dataset)).kind != self.kind:
            raise InputError(f"The model is {self.model_name}, but {dataset.source} lists no videos.")
        return dataset

    def _fitted(self, dataset: Dataset) -> Dataset:
        """Images that each lie in a folder below their class's are the frames of videos."""
        if (
            dataset.kind != "image"
            or dataset.in_memory
            or not all(r["name"].count("/") > 1 for r in dataset.records)
        ):
            return dataset
        videos = dict.fromkeys(
            (r["file_name"].rpartition("/")[0], r["name"].rpartition("/")[0], r["label"])
            for r in dataset.records
        )
        records = [Record(file_name=folder, name=name, label=label) for folder, name, label in videos]
        return replace(dataset, kind=self.kind, records=records)

    def record_of(self, given: Any) -> Record:
        if (
            isinstance(given, np.ndarray)
            and given.dtype == np.uint8
            and given.shape[3:] == (3,)
            and given.size
        ):
            return {"file_name": "the video", "picture": given}
        if not isinstance(given, str | Path):
            raise InputError("Give the path of a video, or its frames as an RGB uint8 array (T, H, W, 3).")
        return super().record_of(given)

    def is_worth_watching(self, cfg: CfgNode, path: str) -> bool:
        return probe_video(path).frames > _LONG_VIDEO * cfg.INPUT.VIDEO.NUM_FRAMES * cfg.INPUT.VIDEO.STRIDE

    def watch(
        self, cfg: CfgNode, model: nn.Module, path: str, outputs: Sequence[Path], threshold: float
    ) -> str:
        mapper = VideoMapper(cfg, False)

        def classify(clip: torch.Tensor) -> torch.Tensor:
            views = mapper.crops(clip[None])
            return self.answer(
                cfg, model, [{"views": views.flip(1) if cfg.INPUT.FORMAT == "BGR" else views}]
            )[0]

        return write_timeline(cfg, classify, path, outputs)

    def batches_in_testing(self, model: nn.Module) -> bool:
        return False

    def _picture(self, path: str, brief: bool) -> Image.Image:
        return draw_strip(path, 3 if brief else 6)


@register_task
class VectorClassification(ImageClassification):
    """It takes images too, as one long vector."""

    kind = "vector"
    model_name = "an MLP"
    default_config = "glorot/tanh_n.yaml"
    mapper_class = VectorMapper

    def check(self, settings: Settings) -> None:
        cfg = settings.cfg
        refuse_ignored(settings, self.model_name, (*_OF_DETECTORS, "INPUT.MIN_SIZE_TRAIN"))
        unused = {
            "MODEL.RESNETS.NORM": "",
            "MODEL.BACKBONE.FREEZE_AT": 0,
            "MODEL.WEIGHT_STANDARDIZATION": False,
        }
        require_unset(cfg, unused | _NO_COLOR_CHANGES | {"INPUT.RANDOM_FLIP": "none"}, self.model_name)
        if len(set(cfg.MODEL.PIXEL_MEAN)) > 1 or len(set(cfg.MODEL.PIXEL_STD)) > 1:
            raise InputError("For an MLP, MODEL.PIXEL_MEAN and MODEL.PIXEL_STD must each repeat one number.")

    def follow(self, settings: Settings, training: Dataset | None, tested: Sequence[Dataset]) -> Changes:
        return super().follow(settings, training, tested) | (
            follow_vectors(settings, training) if training else {}
        )

    def recipe(self, data: Dataset, hardware: Hardware) -> Recipe:
        return Recipe(self.default_config, holds_out=True)

    def require_fit(self, cfg: CfgNode, dataset: Dataset) -> None:
        require_same_vectors(cfg, dataset)

    def _fitted(self, dataset: Dataset) -> Dataset:
        return replace(dataset, kind=self.kind) if dataset.kind == "image" else dataset

    def record_of(self, given: Any) -> Record:
        if isinstance(given, np.ndarray) and given.ndim == 1:
            return {"file_name": "the vector", "values": given.astype(np.float32)}
        return super().record_of(given)


class _Augmented:
    """Each augmentation takes a uint8 tensor with the channels first, and returns one of its size."""

    def __init__(self, mapper: Mapper, augmentations: Sequence[Any]) -> None:
        self.mapper, self.augmentations = mapper, augmentations

    def __call__(self, record: Record) -> Sample:
        sample = self.mapper(record)
        for augment in self.augmentations:
            sample["image"] = augment(sample["image"])
        return sample


def _logits(model: Any, views: torch.Tensor) -> torch.Tensor:
    return model.logits(model.normalize(views)).mean(dim=1)


def _finite(dataset: Dataset, predictions: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    for record, row in zip(dataset.records, predictions, strict=True):
        if not np.isfinite(row).all():
            raise Diverged(f"The model's output is not finite for {record['name']}")
    return predictions
