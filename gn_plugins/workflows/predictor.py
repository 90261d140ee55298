"""Opens a trained model: a run, a checkpoint, a published model, or a config with weights."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog

from ..config import ConfigSource, Origin
from ..data.dataset import Dataset
from ..data.records import Json
from ..engine.checkpoint import read_weights
from ..engine.distributed import Comm
from ..engine.inference import inferring
from ..engine.results_folder import describe_file, saved_results
from ..engine.run_folder import RunFolder
from ..engine.threads import sharing_cores
from ..errors import InputError
from ..extensions import import_parts
from ..tasks import task_of
from ..tasks.base import inference_batch_size
from ..tasks.deep_images import refuse_other_scale
from ..weights.contents import Weights
from ..weights.load import load_weights
from ..weights.provenance import VIDEO_KEYS
from ..weights.published import find_by_name, licence_of
from ..weights.rename import is_resnet
from ..weights.settings import propose_for_inference
from .inputs import numerals
from .models import adopt_data, adopt_weights, build_on_cpu, require_same_scale
from .request import Request, configure
from .resolve import Settings

logger = logging.getLogger(__name__)

_WEIGHTS_SUFFIXES = (".pth", ".safetensors", ".pkl", ".pyth")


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
        task = task_of(settings.cfg)
        recorded = task.config.recorded_keys(settings.cfg)
        licence = weights.licence or licence_of(settings["MODEL.INITIAL_WEIGHTS"])
        settings = settings.changed(
            {"MODEL.CATEGORY_IDS": list(weights.category_ids), "MODEL.LICENCE": licence}
        )
        settings = adopt_weights(settings, propose_for_inference(settings.cfg, weights, recorded))
        labelled = None
        if not weights.class_names:  # The data must then say which classes are things.
            labelled = next((dataset for dataset in tested if dataset.things), None)
        self.settings = adopt_data(settings, classes, labelled, None, tested)
        self.cfg = self.settings.cfg
        # Before format 3, the range was not taken from the training images.
        self._knows_scale = not (weights.files and weights.files.fingerprint)
        if self._knows_scale:
            require_same_scale(self.settings, tested, weights.config)
        for dataset in tested:
            task.data.require_fit(self.cfg, dataset)
        self.class_names = list(classes)
        self.model = build_on_cpu(self.settings).eval()
        for line in load_weights(self.model, weights, self.cfg, evaluating=True):
            logger.info(line)
        self._has_warned = False

    def on_device(self) -> "Predictor":
        """Moves the model from the CPU, where it was built, to MODEL.DEVICE."""
        self.model.to(Comm().device(self.cfg.MODEL.DEVICE))
        return self

    def __call__(self, images: Any) -> Any:
        """Runs the model on a path, a PIL image or an RGB uint8 array, or on a list of them.

        A detector returns detectron2's ``Instances`` and a classifier a tensor of probabilities,
        on the CPU. For a list, the result is a list.
        """
        if not isinstance(images, list | tuple):
            return self([images])[0]
        cfg = self.cfg
        task = task_of(cfg)
        mapper = task.data.mapper(cfg, False)
        records = [task.data.record_of(image) for image in images]
        if self._knows_scale:
            self.settings.adopt(*refuse_other_scale(cfg, records, "The input"))
        self._has_warned = self._has_warned or task.inference.warn_of_inputs(cfg, records)
        size = inference_batch_size(cfg, self.model)
        outputs = []
        with inferring(cfg, self.model):
            for start in sharing_cores(range(0, len(records), size)):
                samples = [mapper(record) for record in records[start : start + size]]
                outputs += task.inference.outputs(cfg, self.model, samples)
        return outputs


@dataclass
class TrainedModel:
    """The config and the weights of a trained model, before the model is built."""

    settings: Settings
    weights: Weights

    @classmethod
    def open(cls, request: Request) -> "TrainedModel":
        """Finds the model that ``request.config`` and ``request.weights`` name."""
        import_parts(request.imports)
        name = str(request.config)
        folder = RunFolder(name)
        is_export = (folder.path / "model.safetensors").is_file() and not folder.config.exists()
        is_file = folder.path.suffix in _WEIGHTS_SUFFIXES and not folder.path.is_dir()
        # A user's own config or run folder goes before a published model of that name.
        is_published = find_by_name(name) and not folder.path.exists()
        if "://" in name or is_export or is_file or is_published:
            if request.weights is not None:
                raise InputError(f"{name} holds weights already. Leave out --weights.")
            home = folder.path.parent if folder.path.is_file() else Path("output")
            weights = read_weights(name)
            if weights.licence and not weights.exact:
                logger.info(f"The licence of {name} is {weights.licence}.")
            return cls.of_checkpoint(request, weights, RunFolder(home))

        files = [] if folder.path.is_dir() else request.config_files()
        if not files:
            settings = _configure_run(request, folder)
        elif _stands_for_its_run(files[-1]):
            settings = _configure_run(request, RunFolder(folder.path.parent))
        else:
            settings = configure([*files, request.command_line()])
        if not settings["MODEL.WEIGHTS"]:
            raise InputError("There are no weights to run: give a run folder, or --weights.")
        weights = read_weights(settings["MODEL.WEIGHTS"])
        if any(file.values.keys() & VIDEO_KEYS for file in files):  # It states a protocol.
            weights.settings = {k: v for k, v in weights.settings.items() if k not in VIDEO_KEYS}
        return cls(settings, weights)

    @classmethod
    def of_checkpoint(cls, request: Request, weights: Weights, home: RunFolder) -> "TrainedModel":
        """Takes the config from ``weights``, or else from the run ``home`` in which they lie."""
        # The name of a published model may end in .py, but is no Python config.
        request = replace(request, config=None, weights=str(weights.path))
        if weights.config is not None:
            saved = ConfigSource(Origin.RUN, str(weights.path), weights.config)
            return cls(_configure_saved(request, [saved], home), weights)
        if not weights.exact or not home.config.is_file():
            raise InputError(
                f"{weights.source} holds no config. Give one, and this file with --weights."
            )
        return cls(_configure_run(request, home), weights)

    def predictor(self) -> Predictor:
        return Predictor(self.settings, self.weights, self.classes_for(None))

    def results(self) -> Json:
        """Returns the results that lie beside these weights, if they are of them."""
        digest = describe_file(self.weights.path)["digest"]
        for results in saved_results(self.weights.path.parent)[:1]:
            if results.get("weights", {}).get("digest") == digest:
                return results
        return {}

    def best_threshold(self) -> float | None:
        """Returns the score with the best F1 on files that the model was not trained on."""
        results = self.results()
        if "best_f1" in results and "seen_in_training" not in results:
            return math.floor(1000 * results["best_f1"]["threshold"]) / 1000
        return self.weights.threshold

    @property
    def class_names(self) -> list[str]:
        """Empty if neither the weights nor the config name the classes."""
        configured = [str(name) for name in self.settings["MODEL.CLASS_NAMES"]]
        return self.weights.class_names or configured

    def classes_for(self, dataset: Dataset | None) -> list[str]:
        """Returns the model's classes. Unnamed ones take the names in ``dataset``, if they fit."""
        if self.class_names:
            return self.class_names
        cfg = self.settings.cfg
        source = self.weights.source
        if all(is_resnet(name) or name.startswith("backbone.") for name in self.weights.tensors):
            raise InputError(f"{source} is only a backbone. Train a model from it first.")
        key, count = task_of(cfg).config.num_classes(cfg)
        if key and self.weights.num_classes:
            count = self.weights.num_classes
        if dataset is None:  # The config's registered dataset may know the names.
            for name in filter(DatasetCatalog.__contains__, cfg.DATASETS.TRAIN):
                names = MetadataCatalog.get(name).get("thing_classes", [])
                if len(names) == count:
                    return list(names)
        if dataset is None or dataset.numbered:
            return numerals(count)
        if count != len(dataset.classes):
            raise InputError(
                f"{source} predicts {count} unnamed classes, but {dataset.source} has "
                f"{len(dataset.classes)}. Name the weights' classes in order in MODEL.CLASS_NAMES."
            )
        return dataset.classes


def _stands_for_its_run(file: ConfigSource) -> bool:
    """Whether this is a run's own config, in which the user has not named other weights."""
    trained = file.values.get("MODEL.TRAINED_WEIGHTS", "")
    return file.origin is Origin.RUN and trained in ("", file.values.get("MODEL.WEIGHTS"))


def _configure_run(request: Request, folder: RunFolder) -> Settings:
    if not folder.config.is_file():
        raise InputError(f"{folder.path} is not a run folder: it has no config.yaml.")
    files = replace(request, config=str(folder.config)).config_files()
    settings = _configure_saved(request, files, folder)
    if settings["MODEL.WEIGHTS"] != str(folder.final):
        return settings
    if not folder.final.exists():
        message = f"{folder.path} has not finished training."
        for newest in folder.checkpoints()[:1]:
            message += f" To use its newest checkpoint, add --weights {newest}"
        raise InputError(message)
    if folder.best.exists() and not settings["TEST.KEEP_BEST"]:
        logger.info(
            f"Using the final weights. For the best on validation, add: --weights {folder.best}"
        )
    return settings


def _configure_saved(request: Request, saved: list[ConfigSource], folder: RunFolder) -> Settings:
    """Resets what describes the machine and the command that trained the model."""
    values = {
        "MODEL.DEVICE": "auto",
        "MODEL.WEIGHTS": str(folder.final),
        "DATALOADER.SKIP_BAD": False,
        "OUTPUT_DIR": str(folder.path),
    }
    if request.val is not None:
        values["DATASETS.ROOT"] = ""
    reset = ConfigSource(Origin.PLUGIN, "the run's folder", values)
    return configure([*saved, reset, request.command_line()])
