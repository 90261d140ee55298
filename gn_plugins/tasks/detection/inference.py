"""Runs any detector on images."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import cast

from detectron2.config import CfgNode
from detectron2.modeling import GeneralizedRCNN, GeneralizedRCNNWithTTA
from detectron2.structures import Instances
from torch import Tensor, nn

from ...config.schedule import recipe_micro_batch
from ...data.image import shown_size
from ...data.media import VIDEO_SUFFIXES, suffix_of
from ...data.records import Record, Sample
from ...data.video.clips import probe_video
from ...errors import InputError, UnreadableFile, capped
from ...modeling import GNGeneralizedRCNN
from ..precision import inference_precision
from .masks import resized
from .tiles import Detector, detect_in_tiles, resize_image

logger = logging.getLogger(__name__)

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
    detect_whole = partial(_detect_whole, cfg, model)
    if not cfg.INPUT.TILE:
        return _in_best_shape(cfg, detect_whole, samples)
    batch = recipe_micro_batch(cfg) if isinstance(model, GNGeneralizedRCNN) else 1
    return [detect_in_tiles(cfg, detect_whole, sample["image"], batch) for sample in samples]


def _detect_whole(cfg: CfgNode, model: nn.Module, samples: list[Sample]) -> list[Instances]:
    if cfg.TEST.AUG.ENABLED:
        outputs = GeneralizedRCNNWithTTA(cfg, model)(samples)
    elif type(model) is GNGeneralizedRCNN:  # Not pasting its masks saves memory on large photos.
        with inference_precision(cfg, model):
            found = cast(GeneralizedRCNN, model).inference(samples, do_postprocess=False)
        pairs = zip(found, samples, strict=True)
        return [resized(own, (sample["height"], sample["width"])) for own, sample in pairs]
    else:
        outputs = model(samples)
    if not all(isinstance(output, dict) and "instances" in output for output in outputs):
        raise InputError(
            f'{type(model).__name__} returns no "instances". Register a Task for what it returns.'
        )
    return [output["instances"].to("cpu") for output in outputs]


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
