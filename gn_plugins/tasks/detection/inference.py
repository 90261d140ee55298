"""Runs any detector, with masks as large as the image or only as large as their boxes."""

from functools import partial
from typing import Any

from detectron2.config import CfgNode
from detectron2.modeling import GeneralizedRCNNWithTTA
from detectron2.structures import BitMasks, Instances
from torchvision.transforms.v2 import functional as F

from ...config.schedule import recipe_micro_batch
from ...data.records import Sample
from ...errors import InputError
from ...modeling import GNGeneralizedRCNN
from .tiles import Detector, detect_in_tiles

_MASK_SIDE = 56


class FoundInstances(Instances):
    """Also stands in for DefaultPredictor's dict, which tools such as supervision expect."""

    def __getitem__(self, item: Any) -> Instances:
        return self if isinstance(item, str) and item == "instances" else super().__getitem__(item)


def keeps_masks_small(cfg: CfgNode, model: Any) -> bool:
    """Our own model can, and a large photo then takes little memory."""
    return type(model) is GNGeneralizedRCNN and not cfg.TEST.AUG.ENABLED


def whole_detections(cfg: CfgNode, model: Any, samples: list[Sample]) -> list[Instances]:
    """Returns each sample's detections, with masks as large as its image."""
    return _in_best_shape(cfg, partial(_postprocessed, cfg, model), samples)


def _postprocessed(cfg: CfgNode, model: Any, samples: list[Sample]) -> list[Instances]:
    outputs = (GeneralizedRCNNWithTTA(cfg, model) if cfg.TEST.AUG.ENABLED else model)(samples)
    if not all(isinstance(output, dict) and "instances" in output for output in outputs):
        raise InputError(
            f'{type(model).__name__} returns no "instances". Register a Task for what it returns.'
        )
    return [output["instances"].to("cpu") for output in outputs]


def small_detections(cfg: CfgNode, model: Any, samples: list[Sample]) -> list[Instances]:
    """As before detectron2's post-processing: each mask covers only its box."""
    detect = partial(_detect, cfg, model)
    if not cfg.INPUT.TILE:
        return _in_best_shape(cfg, detect, samples)
    batch = recipe_micro_batch(cfg) if isinstance(model, GNGeneralizedRCNN) else 1
    return [detect_in_tiles(cfg, detect, sample["image"], batch) for sample in samples]


def _in_best_shape(cfg: CfgNode, detect: Detector, samples: list[Sample]) -> list[Instances]:
    """Runs ``detect`` on the samples, and with TEST.BOTH_SHAPES also on square copies of them.

    Returns each sample's more confident result: a model is surer of the shape that it learned.
    """
    found = detect(samples)
    oblong = [i for i, own in enumerate(samples) if own["image"].shape[1] != own["image"].shape[2]]
    if not cfg.TEST.BOTH_SHAPES or not oblong:
        return found
    copies = [_stretched(samples[index], cfg.INPUT.MIN_SIZE_TEST) for index in oblong]
    for index, stretched in zip(oblong, detect(copies), strict=True):
        # Squaring keeps many weak detections from outweighing a few sure ones.
        if stretched.scores.square().sum() > found[index].scores.square().sum():
            found[index] = stretched
    return found


def _stretched(sample: Sample, side: int) -> Sample:
    """Returns the sample with its image as a square. Pillow resizes it, as the exports expect."""
    picture = F.resize(F.to_pil_image(sample["image"]), [side, side])
    return sample | {"image": F.pil_to_tensor(picture)}


def _detect(cfg: CfgNode, model: Any, samples: list[Sample]) -> list[Instances]:
    if keeps_masks_small(cfg, model):
        return model.inference(samples, do_postprocess=False)
    found = _postprocessed(cfg, model, samples)
    for own in found:
        if own.has("pred_masks"):
            own.pred_masks = (
                BitMasks(own.pred_masks).crop_and_resize(own.pred_boxes.tensor, _MASK_SIDE)[:, None].float()
            )
    return found
