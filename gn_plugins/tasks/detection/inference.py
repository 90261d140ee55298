"""Runs any detector on images and videos."""

import json
import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import cast

import numpy as np
from detectron2.config import CfgNode
from detectron2.modeling import GeneralizedRCNN, GeneralizedRCNNWithTTA
from detectron2.structures import BitMasks, Instances
from PIL import Image
from torch import Tensor, nn

from ...config.schedule import recipe_micro_batch
from ...data.image import shown_size
from ...data.media import VIDEO_SUFFIXES, suffix_of
from ...data.records import Annotation, Json, Record, Sample
from ...data.video.clips import probe_video
from ...data.video.stream import Frame, FrameReader, writing_video
from ...errors import InputError, UnreadableFile, capped
from ...files import replacing
from ...modeling import GNGeneralizedRCNN
from ...progress import progress
from ..base import Task
from ..fonts import keyed
from ..precision import inference_precision
from .masks import resized
from .objects import objects_among
from .pictures import draw_on
from .tiles import Detector, detect_in_tiles, resize_image

logger = logging.getLogger(__name__)

_MASK_SIDE = 56
# An image that is shrunk this many times more than the training images loses its small objects.
_MAX_EXTRA_SHRINKING = 2.5
# Taken as the training images' shrinking, for runs that did not record their size.
_USUAL_SHRINKING = 3


class FoundInstances(Instances):
    """Instances that also stand in for DefaultPredictor's dict, which supervision expects."""

    def __getitem__(self, item: str | int | slice | Tensor) -> Instances:
        if isinstance(item, str) and item == "instances":
            return self
        return super().__getitem__(item)


def _keeps_masks_small(cfg: CfgNode, model: nn.Module) -> bool:
    """Returns whether the model can skip pasting its masks, which saves memory on large photos."""
    return type(model) is GNGeneralizedRCNN and not cfg.TEST.AUG.ENABLED


def detect(cfg: CfgNode, model: nn.Module, samples: list[Sample]) -> list[Instances]:
    """Runs a detector, in tiles if INPUT.TILE is set.

    Args:
        cfg: the model's config.
        model: a detector in eval mode.
        samples: from the test mapper, each with an "image" of shape (3, H, W).

    Returns:
        Each sample's detections on the CPU, in its original pixels. Where the model allows it, the
        masks are not yet pasted, and are ``box_masks``.
    """
    detect_small = partial(_detect_small, cfg, model)
    if cfg.INPUT.TILE:
        batch = recipe_micro_batch(cfg) if isinstance(model, GNGeneralizedRCNN) else 1
        found = [detect_in_tiles(cfg, detect_small, sample["image"], batch) for sample in samples]
    elif _keeps_masks_small(cfg, model):
        found = _in_best_shape(cfg, detect_small, samples)
    else:
        return _in_best_shape(cfg, partial(_detect_whole, cfg, model), samples)
    pairs = zip(found, samples, strict=True)
    return [resized(own, (sample["height"], sample["width"])) for own, sample in pairs]


def _detect_whole(cfg: CfgNode, model: nn.Module, samples: list[Sample]) -> list[Instances]:
    if cfg.TEST.AUG.ENABLED:
        outputs = GeneralizedRCNNWithTTA(cfg, model)(samples)
    else:
        outputs = model(samples)
    if not all(isinstance(output, dict) and "instances" in output for output in outputs):
        raise InputError(
            f'{type(model).__name__} returns no "instances". Register a Task for what it returns.'
        )
    return [output["instances"].to("cpu") for output in outputs]


def _detect_small(cfg: CfgNode, model: nn.Module, samples: list[Sample]) -> list[Instances]:
    if _keeps_masks_small(cfg, model):
        with inference_precision(cfg, model):
            return cast(GeneralizedRCNN, model).inference(samples, do_postprocess=False)
    found = _detect_whole(cfg, model, samples)
    for own in found:
        if own.has("pred_masks"):
            masks = BitMasks(own.pred_masks).crop_and_resize(own.pred_boxes.tensor, _MASK_SIDE)
            own.pred_masks = masks[:, None].float()
    return found


def _in_best_shape(cfg: CfgNode, detect: Detector, samples: list[Sample]) -> list[Instances]:
    """Runs ``detect`` on the samples, and with TEST.BOTH_SHAPES also on square copies of them.

    Returns each sample's more confident result: a model is surer of the shape that it learned.
    """
    found = detect(samples)
    squares = {}
    for index, sample in enumerate(samples):
        _, height, width = sample["image"].shape
        if cfg.TEST.BOTH_SHAPES and height != width:
            image = resize_image(sample["image"], [cfg.INPUT.MIN_SIZE_TEST] * 2)
            squares[index] = sample | {"image": image}
    if squares:
        for index, stretched in zip(squares, detect(list(squares.values())), strict=True):
            # Squaring keeps many weak detections from outweighing a few sure ones.
            if stretched.scores.square().sum() > found[index].scores.square().sum():
                found[index] = stretched
    return found


def warn_of_shrinking(cfg: CfgNode, records: Sequence[Record]) -> bool:
    """Warns of inputs that are shrunk so much more than in training that small objects are lost.

    Args:
        cfg: gives the test size and the size of the training images.
        records: the images or videos to be predicted.

    Returns:
        Whether it warned.
    """
    test_side = cfg.INPUT.MIN_SIZE_TEST
    if cfg.INPUT.TILE or not test_side:
        return False
    trained_side = cfg.INPUT.TRAINED_SIDE or _USUAL_SHRINKING * test_side
    too_large = []
    for record in records:
        path = record["file_name"]
        with suppress(UnreadableFile):  # Whoever decodes it reports that.
            if suffix_of(path) in VIDEO_SUFFIXES:
                size = probe_video(path)[1:]
            else:
                size = shown_size(record.get("picture") or path)
            shrinking = max(min(size) / test_side, max(size) / cfg.INPUT.MAX_SIZE_TEST)
            if shrinking > _MAX_EXTRA_SHRINKING * max(trained_side / test_side, 1):
                too_large.append(f"{record.get('name', path)} ({shrinking:.0f} times)")
    if too_large:
        logger.warning(
            f"These are shrunk far more than the training images: {capped(too_large)}. "
            "If they show more objects, and not the same ones in finer detail, "
            f"add --tile {max(trained_side, 32)}. In Python, that is the option INPUT.TILE."
        )
    return bool(too_large)


def annotate_video(
    task: Task, cfg: CfgNode, model: nn.Module, path: str, outputs: Sequence[Path], threshold: float
) -> str:
    """Runs a detector on each frame of a video.

    Args:
        task, cfg, model: the detector's task and config, and the detector in eval mode.
        path: the video.
        outputs: where to write the annotated video, and a line of JSON for each frame.
        threshold: the minimum score of a detection.

    Returns:
        A line that says what was found.
    """
    reader = FrameReader(path)
    mapper = task.data.mapper(cfg, False)
    classes = cfg.MODEL.CLASS_NAMES
    batch_size = recipe_micro_batch(cfg) if task.inference.takes_batches(model) else 1
    frames = iter(progress(reader, Path(path).name, unit="frame"))
    num_frames = 0
    most = Counter[int]()
    with writing_video(outputs[0], reader) as add_frame, replacing(outputs[1]) as lines:
        while batch := list(islice(frames, batch_size)):
            pictures = [Image.fromarray(frame.pixels) for frame in batch]
            samples = [mapper(Record(file_name=path, picture=picture)) for picture in pictures]
            for frame, found in zip(
                batch, task.inference.predict(cfg, model, samples), strict=True
            ):
                objects = objects_among(found, threshold)
                line = {
                    "frame": num_frames,
                    "seconds": round(frame.seconds, 6),
                    "detections": [_as_entry(cfg, item) for item in objects],
                }
                lines.write(json.dumps(line).encode() + b"\n")
                add_frame(partial(_draw_frame, frame, objects, classes))
                most |= Counter(item["category_id"] for item in objects)
                num_frames += 1
    if not most:
        return f"{num_frames} frames; nothing scores {threshold:g} or more"
    counts = ", ".join(f"{count} {keyed(classes)[label]}" for label, count in most.most_common())
    return f"{num_frames} frames; at most {counts} at a time"


def _as_entry(cfg: CfgNode, item: Annotation) -> Json:
    label = item["category_id"]
    ids = cfg.MODEL.CATEGORY_IDS
    category_id = ids[label] if ids and None not in ids else label + 1
    return {**item, "category_id": category_id, "category_name": cfg.MODEL.CLASS_NAMES[label]}


def _draw_frame(frame: Frame, objects: Sequence[Annotation], classes: Sequence[str]) -> Frame:
    picture = Image.fromarray(frame.pixels)
    draw_on(picture, objects, classes, frame.pixels.shape[:2])
    return frame._replace(pixels=np.asarray(picture))
