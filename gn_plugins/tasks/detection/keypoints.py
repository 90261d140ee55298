"""Finding objects with their keypoints."""

import logging
from collections.abc import Sequence
from typing import ClassVar

from detectron2.config import CfgNode
from detectron2.modeling import ROI_KEYPOINT_HEAD_REGISTRY
from pycocotools.cocoeval import Params

from ...config import Changes, Settings
from ...config.validate import require_registered, require_unset
from ...data.dataset import Dataset
from ...data.records import Record
from ...errors import InputError, capped
from ...weights.provenance import KEYPOINT_KEYS
from ..base import register_task
from .task import Detection

logger = logging.getLogger(__name__)

_NAMES, _SIGMAS = "MODEL.KEYPOINT_NAMES", "TEST.KEYPOINT_OKS_SIGMAS"
_COCO_SIGMAS = Params("keypoints").kpt_oks_sigmas.round(3).tolist()
# About the mean of COCO's.
_USUAL_SIGMA = 0.067


@register_task
class Keypoints(Detection):
    model_name = "a keypoint detector"
    headlines: ClassVar = {"keypoint AP": ("keypoints", "AP"), **Detection.headlines}

    def matches(self, cfg: CfgNode) -> bool:
        return cfg.MODEL.KEYPOINT_ON

    def check(self, settings: Settings) -> None:
        super().check(settings)
        require_registered(settings.cfg, "MODEL.ROI_KEYPOINT_HEAD.NAME", ROI_KEYPOINT_HEAD_REGISTRY)
        require_unset(settings.cfg, {"TEST.AUG.ENABLED": False}, self.model_name)

    def follow(
        self, settings: Settings, training: Dataset | None, tested: Sequence[Dataset]
    ) -> Changes:
        changes = super().follow(settings, training, tested)
        known = [dataset.keypoints for dataset in tested if dataset.keypoints]
        names = training.keypoints if training else settings[_NAMES] or next(iter(known), [])
        count, sigmas = (
            len(names) or settings["MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS"],
            settings[_SIGMAS],
        )
        if not sigmas:
            sigmas = _COCO_SIGMAS if count == len(_COCO_SIGMAS) else [_USUAL_SIGMA] * count
            if count != len(_COCO_SIGMAS):
                logger.info(
                    f"Keypoint AP takes {_USUAL_SIGMA} as every keypoint's OKS sigma. {_SIGMAS} sets others."
                )
        if len(sigmas) != count:
            raise InputError(
                f"{_SIGMAS} has {len(sigmas)} values, but there are {count} keypoints."
            )
        return changes | {
            _NAMES: list(names),
            "MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS": count,
            _SIGMAS: list(sigmas),
        }

    def sided_names(self, settings: Settings, training: Dataset) -> list[Sequence[str]]:
        return [*super().sided_names(settings, training), training.keypoints]

    def recorded_keys(self, cfg: CfgNode) -> tuple[str, ...]:
        return super().recorded_keys(cfg) + KEYPOINT_KEYS

    def accept(self, cfg: CfgNode, dataset: Dataset) -> Dataset:
        if dataset.kind == self.kind and not any(
            any(item.get("keypoints", ())) for item in dataset.objects()
        ):
            raise InputError(
                f"{dataset.source} has no keypoints, or its categories list different ones "
                'under "keypoints". '
                "For boxes alone, add: MODEL.KEYPOINT_ON False"
            )
        return super().accept(cfg, dataset)

    def require_fit(self, cfg: CfgNode, dataset: Dataset) -> None:
        if dataset.keypoints and dataset.keypoints != cfg.MODEL.KEYPOINT_NAMES:
            raise InputError(
                f"{dataset.source} must list the model's keypoints in its order: "
                f"{capped(cfg.MODEL.KEYPOINT_NAMES)}."
            )

    def trainable(self, cfg: CfgNode, records: list[Record]) -> list[Record]:
        def labelled(record: Record) -> int:
            return sum(
                shown > 0
                for item in record["annotations"]
                for shown in item.get("keypoints", [])[2::3]
            )

        least = cfg.MODEL.ROI_KEYPOINT_HEAD.MIN_KEYPOINTS_PER_IMAGE
        return [record for record in super().trainable(cfg, records) if labelled(record) >= least]
