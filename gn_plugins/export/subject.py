"""The trained model that is being exported, and what travels with it."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from detectron2.config import CfgNode
from torch import nn

from ..config import get_value
from ..data.records import Json
from ..modeling.convs import NormedConv2d
from ..tasks import Results, task_of

# By name: boxes, scores, classes and masks, or probabilities.
Outputs = dict[str, np.ndarray]
# From RGB uint8 images or videos to an exported model's outputs for each.
Runner = Callable[[list[np.ndarray]], list[Outputs]]


@dataclass
class Subject:
    """A trained model to export, with its config and what is known of its run."""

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

    def folded_model(self) -> nn.Module:
        """Returns a copy of the model on the CPU, whose convs hold their standardized filters."""
        model = deepcopy(self.model).cpu().eval().requires_grad_(False)
        for conv in model.modules():
            if isinstance(conv, NormedConv2d) and conv.filters is not None:
                conv.weight.copy_(conv.filters(conv.weight))
                conv.filters = None
        return model

    def metadata(self) -> Json:
        """Returns what a caller needs to know beside the graph, such as the class names."""
        cfg = self.cfg
        facts: Json = {"class_names": list(cfg.MODEL.CLASS_NAMES)}
        keys = task_of(cfg).inference.threshold_keys(cfg)
        if keys:
            threshold = get_value(cfg, keys[0])
            facts["score_threshold"] = threshold
            facts["threshold"] = max(self.best_threshold or 0.5, threshold)
        if self.tile:
            facts["tile_size"] = self.tile
        if cfg.INPUT.VALUE_RANGE:
            facts["value_range"] = list(cfg.INPUT.VALUE_RANGE)
        if self.example.ndim == 4 and cfg.INPUT.VIDEO.FPS:
            facts["fps"] = cfg.INPUT.VIDEO.FPS
        return facts
