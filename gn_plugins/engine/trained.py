"""Opens a trained model, from a run folder or from a config and weights."""

import logging
from dataclasses import dataclass, replace

from detectron2.config import CfgNode
from torch import nn

from ..config.load import COMMAND_LINE, load_config
from ..config.run_config import lies_in_a_run, names_other_weights, runs_config
from ..data.dataset import Dataset
from ..errors import InputError
from ..weights.load import load_weights
from ..weights.read import Weights, read_weights
from ..weights.settings import adopt_settings
from .datasets import adopt_classes, numerals
from .models import build_on_cpu
from .request import Request, configure
from .run_folder import RunFolder

logger = logging.getLogger(__name__)


@dataclass
class Trained:
    cfg: CfgNode
    weights: Weights
    explicit: dict[str, str]

    @classmethod
    def open(cls, request: Request) -> "Trained":
        folder = RunFolder(request.config)
        if lies_in_a_run(folder.path):
            # Wherever the run has been copied to, its config stands for that folder.
            cfg, explicit = load_config(request.config)
            if runs_config(explicit) and not names_other_weights(cfg, explicit):
                folder = RunFolder(folder.path.parent)
        if folder.path.is_dir():
            cfg, explicit = _configure_run(request, folder)
        else:
            cfg, explicit = configure(request)
        if not cfg.MODEL.WEIGHTS:
            raise InputError("There are no weights to run: give a run folder, or --weights.")
        weights = read_weights(cfg.MODEL.WEIGHTS)
        for line in adopt_settings(cfg, weights, explicit, evaluating=True):
            logger.info(line)
        return cls(cfg, weights, explicit)

    @property
    def class_names(self) -> list[str] | None:
        return self.weights.class_names or [str(name) for name in self.cfg.MODEL.CLASS_NAMES] or None

    def classes_for(self, dataset: Dataset | None) -> list[str]:
        """The model's classes. Weights that do not name theirs take the data's, if the counts agree."""
        if self.class_names is not None:
            return self.class_names
        count = self.weights.num_classes
        if count is None:
            raise InputError(f"{self.cfg.MODEL.WEIGHTS} is only a backbone. Train a model from it first.")
        if dataset is None or dataset.numbered:
            return numerals(count)
        if count != len(dataset.classes):
            raise InputError(
                f"{self.cfg.MODEL.WEIGHTS} predicts {count} unnamed classes, but {dataset.source} has "
                f"{len(dataset.classes)}. Name the weights' classes in order in MODEL.CLASS_NAMES."
            )
        return dataset.classes

    def build(self, classes: list[str]) -> nn.Module:
        adopt_classes(self.cfg, classes, self.weights.category_ids)
        model = build_on_cpu(self.cfg)
        for line in load_weights(model, self.weights, self.cfg, evaluating=True):
            logger.info(line)
        return model.eval()


def _configure_run(request: Request, folder: RunFolder) -> tuple[CfgNode, dict[str, str]]:
    if not folder.config.is_file():
        raise InputError(f"{folder.path} is not a run folder: it has no config.yaml.")
    # These describe the machine and the command that trained the run, not the model.
    fresh = ["MODEL.DEVICE", "auto", "DATALOADER.SKIP_BAD", "False", "OUTPUT_DIR", str(folder.path)]
    if request.val is not None:
        fresh += ["DATASETS.ROOT", ""]
    cfg, explicit = configure(replace(request, config=str(folder.config), options=[*fresh, *request.options]))
    if explicit.get("MODEL.WEIGHTS") != COMMAND_LINE:
        if not folder.final.exists():
            newest = next(iter(folder.checkpoints()), None)
            hint = f" To use its newest checkpoint, add --weights {newest}" if newest else ""
            raise InputError(f"{folder.path} has not finished training.{hint}")
        cfg.MODEL.WEIGHTS = str(folder.final)
        if folder.best.exists():
            logger.info(f"Using the final weights. For the best on validation, add: --weights {folder.best}")
    return cfg, explicit
