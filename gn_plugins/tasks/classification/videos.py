"""Classifying videos."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from detectron2.config import CfgNode
from PIL import Image
from torch import Tensor, nn

from ...config import Proposal, get_value
from ...config.validate import ignored_by, require_unset
from ...data.dataset import Dataset
from ...data.media import VIDEO_SUFFIXES
from ...data.records import Record
from ...data.video.clips import probe_video, read_clips, spatial_crops
from ...errors import InputError
from ...weights.provenance import PROTOCOL_KEYS, SLOW, STEM_TIME_STRIDE, VIDEO_KEYS
from ..base import VideoAnnotator, register_task
from ..mirror import propose_flip
from ..pictures import draw_strip
from ..results import Results, Table
from .images import (
    DETECTOR_PREFIXES,
    NO_COLOR_CHANGES,
    NO_MLP,
    ClassifierEvaluator,
    ClassifierInference,
    ClassifierVisualizer,
    ImageClassification,
    ImageConfig,
    ImageData,
)
from .mappers import VideoMapper
from .recipes import video_recipe
from .timeline import write_timeline

# In clips. A longer video is likely to show more than one action.
_LONG_VIDEO = 6
_MOST_FRAMES_TO_EXPORT = 150


class VideoConfig(ImageConfig):
    recipe = staticmethod(video_recipe)

    def check(self, cfg: CfgNode) -> list[Proposal]:
        name = self.task.model_name
        require_unset(cfg, NO_MLP | {"INPUT.SMALL_IMAGES": False}, name)
        if min(cfg.INPUT.MIN_SIZE_TRAIN) < cfg.INPUT.CROP_SIZE:
            raise InputError(
                f"INPUT.CROP_SIZE {cfg.INPUT.CROP_SIZE} does not fit in "
                f"INPUT.MIN_SIZE_TRAIN {cfg.INPUT.MIN_SIZE_TRAIN}."
            )
        proposals = [ignored_by(name, *DETECTOR_PREFIXES, *NO_COLOR_CHANGES, "INPUT.VALUE_RANGE")]
        if cfg.MODEL.BACKBONE.NAME == "build_i3d_backbone":
            resnet = cfg.MODEL.RESNETS
            stem = resnet.STEM_OUT_CHANNELS
            widths = {"WIDTH_PER_GROUP": stem, "RES2_OUT_CHANNELS": 4 * stem}
            unread = [key for key, width in widths.items() if resnet[key] != width]
            keys = (f"MODEL.RESNETS.{key}" for key in ("NUM_GROUPS", "RES5_", "DEFORM_", *unread))
            proposals.append(ignored_by("I3D, which derives its widths from its stem", *keys))
        return proposals

    def propose(
        self, cfg: CfgNode, training: Dataset | None, tested: Sequence[Dataset]
    ) -> list[Proposal]:
        return [] if training is None else [propose_flip(cfg, [cfg.MODEL.CLASS_NAMES])]

    def recorded_keys(self, cfg: CfgNode) -> tuple[str, ...]:
        return (*VIDEO_KEYS, STEM_TIME_STRIDE, SLOW)


class VideoData(ImageData):
    kind = "video"
    files_name = "videos"
    suffixes = VIDEO_SUFFIXES
    mapper = VideoMapper

    def as_own_kind(self, dataset: Dataset) -> Dataset:
        """Images that each lie in a folder below their class's are the frames of videos."""
        if dataset.kind != "image" or dataset.in_memory:
            return dataset
        if not all(record["name"].count("/") > 1 for record in dataset.records):
            return dataset
        videos = {}
        for frame in dataset.records:
            folder = frame["file_name"].rpartition("/")[0]
            name = frame["name"].rpartition("/")[0]
            label = frame["label"]
            videos[folder, name, label] = Record(file_name=folder, name=name, label=label)
        return replace(dataset, kind=self.kind, records=list(videos.values()))

    def record_of(self, given: object) -> Record:
        if isinstance(given, str | Path):
            return super().record_of(given)
        is_array = isinstance(given, np.ndarray)
        if is_array and given.dtype == np.uint8 and given.shape[3:] == (3,) and given.size:  # type: ignore[attr-defined]
            return {"file_name": "the video", "picture": given}
        raise InputError(
            "Give the path of a video, or its frames as an RGB uint8 array (T, H, W, 3)."
        )

    def read_pixels(self, cfg: CfgNode, path: str) -> np.ndarray:
        video = probe_video(path)
        side = min(video.height, video.width, 2 * cfg.INPUT.MIN_SIZE_TEST)
        frames = min(video.frames, _MOST_FRAMES_TO_EXPORT)
        return read_clips(path, frames, 1, 1, short_side=side)[0].permute(1, 2, 3, 0).numpy()


class VideoInference(ClassifierInference):
    files_in_a_calibration_batch = 1

    def takes_batches(self, model: nn.Module) -> bool:
        return False


class VideoEvaluator(ClassifierEvaluator):
    def score(self, cfg: CfgNode, dataset: Dataset, predictions: Sequence[np.ndarray]) -> Results:
        protocol = {name: get_value(cfg, key) or None for name, key in PROTOCOL_KEYS.items()}
        return super().score(cfg, dataset, predictions) | {"protocol": protocol}

    def tables(self, results: Results) -> list[Table]:
        protocol = results.get("protocol", {})  # An earlier release's results have none.
        rows = [["protocol", *protocol.values()]] if protocol else []
        return [*super().tables(results), Table(["", *protocol], rows)]


class VideoVisualizer(ClassifierVisualizer):
    def draw_file(self, path: str, brief: bool) -> Image.Image:
        return draw_strip(path, 3 if brief else 6)


class Timeline(VideoAnnotator):
    endings = ("_timeline.json", "_timeline.png")

    def annotates_by_default(self, cfg: CfgNode, path: str) -> bool:
        clip_frames = cfg.INPUT.VIDEO.NUM_FRAMES * cfg.INPUT.VIDEO.STRIDE
        return probe_video(path).frames > _LONG_VIDEO * clip_frames

    def annotate(
        self, cfg: CfgNode, model: nn.Module, path: str, outputs: Sequence[Path], threshold: float
    ) -> str:
        mapper = VideoMapper(cfg, False)

        def classify(clip: Tensor) -> Tensor:
            views = mapper.in_model_order(spatial_crops(clip[None], cfg.TEST.NUM_CROPS), dim=1)
            return self.task.inference.outputs(cfg, model, [{"views": views}])[0]

        return write_timeline(cfg, classify, path, outputs)


@register_task
class VideoClassification(ImageClassification):
    """One label for each video, from the mean of several clips."""

    model_name = "a video classifier"
    default_config = "quick/i3d_gn.yaml"
    hub_pipeline = "video-classification"

    config_class = VideoConfig
    data_class = VideoData
    inference_class = VideoInference
    evaluator_class = VideoEvaluator
    visualizer_class = VideoVisualizer
    video_class = Timeline
