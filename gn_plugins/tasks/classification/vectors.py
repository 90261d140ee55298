"""Classifying vectors with an MLP: the rows of a table, Shapeset, or images as one long vector."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from detectron2.config import CfgNode

from ...config import Proposal, Rule
from ...config.validate import ignored_by, require_unset
from ...data.dataset import Dataset
from ...data.records import Record
from ...errors import InputError
from ..base import register_task
from ..recipe import Hardware, Recipe
from .images import (
    DETECTOR_PREFIXES,
    NO_COLOR_CHANGES,
    ImageClassification,
    ImageConfig,
    ImageData,
    are_pixels,
)
from .mappers import VectorMapper

_UNUSED = {
    "MODEL.RESNETS.NORM": "",
    "MODEL.BACKBONE.FREEZE_AT": 0,
    "MODEL.WEIGHT_STANDARDIZATION": False,
    "INPUT.RANDOM_FLIP": "none",
    **NO_COLOR_CHANGES,
}


class VectorConfig(ImageConfig):
    def check(self, cfg: CfgNode) -> list[Proposal]:
        require_unset(cfg, _UNUSED, self.task.model_name)
        if len(set(cfg.MODEL.PIXEL_MEAN)) > 1 or len(set(cfg.MODEL.PIXEL_STD)) > 1:
            raise InputError(
                "For an MLP, MODEL.PIXEL_MEAN and MODEL.PIXEL_STD must each repeat one number."
            )
        return [ignored_by(self.task.model_name, *DETECTOR_PREFIXES, "INPUT.MIN_SIZE_TRAIN")]

    def propose(
        self, cfg: CfgNode, training: Dataset | None, tested: Sequence[Dataset]
    ) -> list[Proposal]:
        proposals = super().propose(cfg, training, tested)
        if training is None:
            return proposals
        size = 3 * cfg.INPUT.CROP_SIZE**2
        if training.in_memory:
            size = training.records[0]["values"].size
            proposals.append(_propose_scaling(training))
        inputs = {"MODEL.MLP.INPUT_SIZE": size, "MODEL.MLP.INPUT_NAMES": training.columns}
        return [*proposals, Proposal(Rule.DERIVED, inputs, training.source)]

    def recipe(self, data: Dataset, hardware: Hardware) -> Recipe:
        return Recipe(self.task.default_config, holds_out=True)


def _propose_scaling(table: Dataset) -> Proposal:
    values = table.values()
    if are_pixels(values):
        return Proposal(Rule.SUGGESTED, {})
    mean = float(values.mean(dtype=float))
    std = float(values.std(dtype=float)) or 1.0
    scaling = {"MODEL.PIXEL_MEAN": [mean] * 3, "MODEL.PIXEL_STD": [std] * 3}
    return Proposal(Rule.SUGGESTED, scaling, note=f"{table.source}: scaling by its own statistics")


class VectorData(ImageData):
    kind = "vector"
    mapper = VectorMapper

    def as_own_kind(self, dataset: Dataset) -> Dataset:
        return replace(dataset, kind=self.kind) if dataset.kind == "image" else dataset

    def require_fit(self, cfg: CfgNode, dataset: Dataset) -> None:
        if not dataset.in_memory:
            return
        size = dataset.records[0]["values"].size
        if size != cfg.MODEL.MLP.INPUT_SIZE:
            raise InputError(
                f"{dataset.source} has {size} values a sample, but the model takes "
                f"{cfg.MODEL.MLP.INPUT_SIZE}."
            )
        for found, known in zip(dataset.columns, cfg.MODEL.MLP.INPUT_NAMES, strict=False):
            if found.casefold() != str(known).casefold():
                raise InputError(
                    f"{dataset.source} has the column {found!r} where the training table has "
                    f"{known!r}. Give both the same columns in the same order."
                )

    def record_of(self, given: object) -> Record:
        if isinstance(given, np.ndarray) and given.ndim == 1:
            return {"file_name": "the vector", "values": given.astype(np.float32)}
        return super().record_of(given)


@register_task
class VectorClassification(ImageClassification):
    """One label for each vector."""

    model_name = "an MLP"
    default_config = "glorot/tanh_n.yaml"
    hub_pipeline = ""

    config_class = VectorConfig
    data_class = VectorData
