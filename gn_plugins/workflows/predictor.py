"""A trained model, ready to be called."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from detectron2.evaluation import inference_context

from ..config import Settings
from ..config.schedule import recipe_micro_batch
from ..data.dataset import Dataset
from ..data.loaders import seeded_everywhere
from ..engine.devices import torch_settings
from ..tasks import task_of
from ..weights.load import load_weights
from ..weights.read import Weights
from .models import build_on_cpu
from .resolve import resolve

logger = logging.getLogger(__name__)


class Predictor:
    """A trained model with its resizing and normalising. ``gn_plugins.load`` makes one.

    Attributes:
        class_names: The name of each class, in the order of the model's labels.
        model: The torch module.
        cfg: The frozen config that the model was built from.
    """

    def __init__(
        self,
        settings: Settings,
        weights: Weights,
        classes: Sequence[str],
        tested: Sequence[Dataset] = (),
    ) -> None:
        self.settings = resolve(settings, classes, tested=tested, weights=weights)
        self.cfg, self.class_names = self.settings.cfg, list(classes)
        self._has_warned = False
        with seeded_everywhere(
            0
        ):  # Building draws random weights, and not from the caller's generators.
            self.model = build_on_cpu(self.settings).eval()
        for line in load_weights(self.model, weights, self.cfg, evaluating=True):
            logger.info(line)

    def __call__(self, images: Any) -> Any:
        """Runs the model on a path, a PIL image or an RGB uint8 array, or on a list of them.

        A detector returns detectron2's ``Instances`` and a classifier a tensor of probabilities, on the CPU.
        For a list, the result is a list.
        """
        if not isinstance(images, list | tuple):
            return self([images])[0]
        task, answers = task_of(self.cfg), []
        mapper, records = task.mapper(self.cfg, False), [task.record_of(image) for image in images]
        self._has_warned = self._has_warned or task.warn_of(self.cfg, records)
        size = recipe_micro_batch(self.cfg) if task.batches_in_testing(self.model) else 1
        with torch_settings(self.cfg), inference_context(self.model), torch.no_grad():
            for start in range(0, len(records), size):
                answers += task.answer(
                    self.cfg, self.model, [*map(mapper, records[start : start + size])]
                )
        return answers
