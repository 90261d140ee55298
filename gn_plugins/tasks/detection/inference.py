"""Runs any detector, with masks as large as the image or only as large as their boxes."""

from functools import partial
from typing import Any

from detectron2.config import CfgNode
from detectron2.modeling import GeneralizedRCNNWithTTA
from detectron2.structures import BitMasks, Instances

from ...config.schedule import recipe_micro_batch
from ...data.records import Sample
from ...errors import InputError
from ...modeling import GNGeneralizedRCNN
from .tiles import detect_in_tiles

_MASK_SIDE = 56


class FoundInstances(Instances):
    """Also stands in for DefaultPredictor's dict, which tools such as supervision expect."""

    def __getitem__(self, item: Any) -> Instances:
        return self if isinstance(item, str) and item == "instances" else super().__getitem__(item)


def keeps_masks_small(cfg: CfgNode, model: Any) -> bool:
    """Our own model can, and a large photo then takes little memory."""
    return type(model) is GNGeneralizedRCNN and not cfg.TEST.AUG.ENABLED


def whole_detections(cfg: CfgNode, model: Any, samples: list[Sample]) -> list[Instances]:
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
        return detect(samples)
    batch = recipe_micro_batch(cfg) if isinstance(model, GNGeneralizedRCNN) else 1
    return [detect_in_tiles(cfg, detect, sample["image"], batch) for sample in samples]


def _detect(cfg: CfgNode, model: Any, samples: list[Sample]) -> list[Instances]:
    if keeps_masks_small(cfg, model):
        return model.inference(samples, do_postprocess=False)
    found = whole_detections(cfg, model, samples)
    for own in found:
        if own.has("pred_masks"):
            own.pred_masks = (
                BitMasks(own.pred_masks).crop_and_resize(own.pred_boxes.tensor, _MASK_SIDE)[:, None].float()
            )
    return found
