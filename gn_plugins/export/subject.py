"""The trained model that is being exported, and what travels with it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from detectron2.config import CfgNode
from torch import nn

from ..config import get_value
from ..data.records import Json
from ..tasks import Results, task_of

# By name: boxes, scores, classes and masks, or probabilities.
Outputs = dict[str, np.ndarray]
# From RGB uint8 images or videos to an exported model's outputs for each.
Runner = Callable[[list[np.ndarray]], list[Outputs]]


@dataclass
class Subject:
    cfg: CfgNode
    model: nn.Module
    # Where the files will lie once they have passed their check.
    destination: Path
    # A real input, to trace the model with.
    example: np.ndarray
    # The run's scores of these weights, as in results.json. Empty if there are none.
    results: Results
    # The score above which detections had the best F1, if that is known.
    best_threshold: float | None = None
    # The side of the tiles that it was trained on. 0 if it was trained on whole images.
    tile: int = 0
    # The digests of the files that it was trained on.
    trained_on: Sequence[int] = ()

    def metadata(self) -> Json:
        """What a caller needs to know beside the graph."""
        cfg = self.cfg
        facts: Json = {"class_names": list(cfg.MODEL.CLASS_NAMES)}
        if keys := task_of(cfg).threshold_keys(cfg):
            threshold = get_value(cfg, keys[0])
            facts |= {
                "score_threshold": threshold,
                "threshold": max(self.best_threshold or 0.5, threshold),
            }
        if self.tile:
            facts["tile_size"] = self.tile
        if cfg.INPUT.VALUE_RANGE:
            facts["value_range"] = list(cfg.INPUT.VALUE_RANGE)
        if self.example.ndim == 4 and cfg.INPUT.VIDEO.FPS:
            facts["fps"] = cfg.INPUT.VIDEO.FPS
        return facts
