"""Finds the weights and the config that a request names: a run, a checkpoint, or a config with weights."""

import logging
import math
from dataclasses import dataclass, replace
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog

from ..config import Settings, load_settings
from ..config.run_config import lies_in_a_run, names_other_weights, runs_config
from ..data.dataset import Dataset
from ..engine.results_folder import describe_file, saved_results
from ..engine.run_folder import RunFolder
from ..errors import InputError
from ..extensions import import_parts
from ..tasks import task_of
from ..weights.read import Weights, read_weights
from ..weights.rename import is_resnet
from .datasets import numerals
from .request import Request, configure

logger = logging.getLogger(__name__)


@dataclass
class TrainedWeights:
    settings: Settings
    weights: Weights

    @classmethod
    def open(cls, request: Request) -> "TrainedWeights":
        import_parts(request.imports)
        folder = RunFolder(request.config or "")
        published = str(request.config).startswith("hf://") or (
            (folder.path / "model.safetensors").is_file() and not folder.config.exists()
        )
        if published or (
            folder.path.suffix in (".pth", ".safetensors") and not folder.path.is_dir()
        ):
            return cls._of_checkpoint(
                request, RunFolder("output" if published else folder.path.parent)
            )
        if lies_in_a_run(folder.path):
            # Wherever the run has been copied to, its config stands for that folder.
            own = load_settings(folder.path)
            if runs_config(own) and not names_other_weights(own):
                folder = RunFolder(folder.path.parent)
        settings = _of_run(request, folder) if folder.path.is_dir() else configure(request)
        if not settings["MODEL.WEIGHTS"]:
            raise InputError("There are no weights to run: give a run folder, or --weights.")
        return cls(settings, read_weights(settings["MODEL.WEIGHTS"]))

    @classmethod
    def _of_checkpoint(cls, request: Request, folder: RunFolder) -> "TrainedWeights":
        if request.weights is not None:
            raise InputError(f"{request.config} holds weights already. Leave out --weights.")
        weights = read_weights(str(request.config))
        request = replace(request, weights=str(weights.path))
        if weights.config is not None:
            return cls(
                _configure_afresh(
                    replace(request, config=str(weights.path)), folder, weights.config
                ),
                weights,
            )
        if not weights.exact or not folder.config.is_file():
            raise InputError(
                f"{request.config} holds no config. Give one, and this file with --weights."
            )
        return cls(_of_run(request, folder), weights)

    def results(self) -> dict[str, Any]:
        """Those that lie beside these weights, if they are of them."""
        own = describe_file(self.weights.path)["digest"]
        saved = saved_results(self.weights.path.parent)[:1]
        return next(
            (results for results in saved if results.get("weights", {}).get("digest") == own), {}
        )

    def best_threshold(self) -> float | None:
        """The one with the best F1, if these weights were scored on files that they were not trained on."""
        results = self.results()
        if "best_f1" in results and "seen_in_training" not in results:
            return math.floor(1000 * results["best_f1"]["threshold"]) / 1000
        return self.weights.threshold

    @property
    def class_names(self) -> list[str] | None:
        return (
            self.weights.class_names
            or [str(name) for name in self.settings["MODEL.CLASS_NAMES"]]
            or None
        )

    def classes_for(self, dataset: Dataset | None) -> list[str]:
        """The model's classes. Weights that do not name theirs take the data's, if the counts agree."""
        if self.class_names is not None:
            return self.class_names
        cfg, source = self.settings.cfg, self.weights.source
        if all(is_resnet(name) or name.startswith("backbone.") for name in self.weights.tensors):
            raise InputError(f"{source} is only a backbone. Train a model from it first.")
        key, count = task_of(cfg).count_in(cfg)
        count = (key and self.weights.num_classes) or count
        if dataset is None:  # The config's registered dataset may know the names.
            listed = (
                MetadataCatalog.get(name).get("thing_classes", [])
                for name in cfg.DATASETS.TRAIN
                if name in DatasetCatalog
            )
            return next((list(names) for names in listed if len(names) == count), numerals(count))
        if dataset.numbered:
            return numerals(count)
        if count != len(dataset.classes):
            raise InputError(
                f"{source} predicts {count} unnamed classes, but {dataset.source} has "
                f"{len(dataset.classes)}. Name the weights' classes in order in MODEL.CLASS_NAMES."
            )
        return dataset.classes


def _of_run(request: Request, folder: RunFolder) -> Settings:
    if not folder.config.is_file():
        raise InputError(f"{folder.path} is not a run folder: it has no config.yaml.")
    settings = _configure_afresh(replace(request, config=str(folder.config)), folder, None)
    if settings.typed("MODEL.WEIGHTS"):
        return settings
    if not folder.final.exists():
        newest = next(iter(folder.checkpoints()), None)
        hint = f" To use its newest checkpoint, add --weights {newest}" if newest else ""
        raise InputError(f"{folder.path} has not finished training.{hint}")
    if folder.best.exists() and not settings["TEST.KEEP_BEST"]:
        logger.info(
            f"Using the final weights. For the best on validation, add: --weights {folder.best}"
        )
    return settings.changed({"MODEL.WEIGHTS": str(folder.final)})


def _configure_afresh(
    request: Request, folder: RunFolder, saved: dict[str, Any] | None
) -> Settings:
    """Without what describes the machine and the command that trained the run, and not the model."""
    fresh = ["MODEL.DEVICE", "auto", "DATALOADER.SKIP_BAD", "False", "OUTPUT_DIR", str(folder.path)]
    if request.val is not None:
        fresh += ["DATASETS.ROOT", ""]
    return configure(replace(request, options=[*fresh, *request.options]), saved=saved)
