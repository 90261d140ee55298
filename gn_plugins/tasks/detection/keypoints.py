"""Finding objects with their keypoints."""

import logging
from collections.abc import Sequence
from typing import ClassVar

from detectron2.config import CfgNode
from detectron2.data.build import filter_images_with_few_keypoints
from detectron2.modeling import ROI_KEYPOINT_HEAD_REGISTRY
from pycocotools.cocoeval import Params

from ...config import Proposal, Rule
from ...config.validate import require_registered, require_unset
from ...data.dataset import Dataset
from ...data.records import Record
from ...errors import InputError, capped
from ...weights.provenance import KEYPOINT_KEYS
from ..base import register_task
from .task import Detection, DetectionConfig, DetectionData

logger = logging.getLogger(__name__)

_SIGMAS = "TEST.KEYPOINT_OKS_SIGMAS"
_COCO_SIGMAS = Params("keypoints").kpt_oks_sigmas.round(3).tolist()
# About the mean of COCO's.
_USUAL_SIGMA = 0.067


class KeypointConfig(DetectionConfig):
    def check(self, cfg: CfgNode) -> list[Proposal]:
        require_registered(cfg, "MODEL.ROI_KEYPOINT_HEAD.NAME", ROI_KEYPOINT_HEAD_REGISTRY)
        require_unset(cfg, {"TEST.AUG.ENABLED": False}, self.task.model_name)
        return super().check(cfg)

    def propose(
        self, cfg: CfgNode, training: Dataset | None, tested: Sequence[Dataset]
    ) -> list[Proposal]:
        if training is not None:
            names = training.keypoints
        else:
            known = (dataset.keypoints for dataset in tested if dataset.keypoints)
            names = cfg.MODEL.KEYPOINT_NAMES or next(known, [])
        count = len(names) or cfg.MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS
        sigmas = cfg.TEST.KEYPOINT_OKS_SIGMAS or _default_sigmas(count)
        if len(sigmas) != count:
            raise InputError(
                f"{_SIGMAS} has {len(sigmas)} values, but there are {count} keypoints."
            )
        values = {"MODEL.KEYPOINT_NAMES": names, "MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS": count}
        return [
            *super().propose(cfg, training, tested),
            Proposal(Rule.DERIVED, values, f"a model of {count} keypoints"),
            Proposal(Rule.DERIVED, {_SIGMAS: sigmas}),
        ]

    def names_to_mirror(self, cfg: CfgNode, training: Dataset) -> list[Sequence[str]]:
        return [cfg.MODEL.CLASS_NAMES, training.keypoints]

    def recorded_keys(self, cfg: CfgNode) -> tuple[str, ...]:
        return super().recorded_keys(cfg) + KEYPOINT_KEYS


def _default_sigmas(count: int) -> list[float]:
    if count == len(_COCO_SIGMAS):
        return _COCO_SIGMAS
    logger.info(
        f"Keypoint AP takes {_USUAL_SIGMA} as every keypoint's OKS sigma. {_SIGMAS} sets others."
    )
    return [_USUAL_SIGMA] * count


class KeypointData(DetectionData):
    def accept(self, cfg: CfgNode, dataset: Dataset) -> Dataset:
        has_keypoints = any(any(item.get("keypoints", ())) for item in dataset.objects())
        if dataset.kind == self.kind and not has_keypoints:
            raise InputError(
                f"{dataset.source} has no keypoints, or its categories list different ones "
                'under "keypoints". For boxes alone, add: MODEL.KEYPOINT_ON False'
            )
        return super().accept(cfg, dataset)

    def require_fit(self, cfg: CfgNode, dataset: Dataset) -> None:
        if dataset.keypoints and dataset.keypoints != cfg.MODEL.KEYPOINT_NAMES:
            raise InputError(
                f"{dataset.source} must list the model's keypoints in its order: "
                f"{capped(cfg.MODEL.KEYPOINT_NAMES)}."
            )

    def trainable(self, cfg: CfgNode, records: list[Record]) -> list[Record]:
        fewest = cfg.MODEL.ROI_KEYPOINT_HEAD.MIN_KEYPOINTS_PER_IMAGE
        return filter_images_with_few_keypoints(super().trainable(cfg, records), fewest)


@register_task
class Keypoints(Detection):
    """Boxes with keypoints, scored by COCO's keypoint AP."""

    model_name = "a keypoint detector"
    headlines: ClassVar = {"keypoint AP": ("keypoints", "AP"), **Detection.headlines}

    config_class = KeypointConfig
    data_class = KeypointData

    def matches(self, cfg: CfgNode) -> bool:
        return cfg.MODEL.KEYPOINT_ON
