"""Prepares a run from a config that a user's script has built, as the command does from files."""

from collections.abc import Callable
from dataclasses import replace

from detectron2.config import CfgNode
from detectron2.modeling import build_model
from torch import nn

from ..config import Origin
from ..config.node import sources_of
from ..data.dataset import Dataset
from ..engine.checkpoint import read_weights
from ..engine.distributed import Comm
from ..engine.job import Job
from ..engine.run_folder import RunFolder
from ..errors import InputError
from ..messages import showing_messages
from ..tasks import task_of
from ..weights.contents import Weights
from .inputs import check_files, read_training_sets, read_validation_set
from .models import adopt_data
from .preparation import check_training, new_job, resumed_job
from .request import Request, complete
from .resolve import Settings


class Script:
    """Does the preparation in the main process. Every process must call its methods.

    Args:
        cfg: The user's config.
        build: Builds the model from a config.

    Attributes:
        weights: Those of MODEL.WEIGHTS, once ``new_job`` has read them in this process.
    """

    def __init__(self, cfg: CfgNode, build: Callable[[CfgNode], nn.Module] = build_model) -> None:
        if "GN" not in cfg.MODEL:
            raise InputError("Call gn_plugins.add_gn_config(cfg) first.")
        self.sources = sources_of(cfg)
        self.settings = Settings(CfgNode(cfg), None, self.sources)
        self.request = Request(None, build=build)
        self.comm = Comm.current()
        self.weights: Weights | None = None

    def new_job(self) -> Job:
        def prepare() -> Job:
            settings = self._for_training()
            datasets = read_training_sets(settings)
            if settings["MODEL.WEIGHTS"]:
                self.weights = read_weights(settings["MODEL.WEIGHTS"])
            _, job = new_job(self.request, settings, datasets, self.weights, self.comm)
            return job

        with showing_messages():
            return replace(self.comm.run_on_main(prepare), comm=self.comm)

    def resumed_job(self) -> Job | None:
        """Returns None if OUTPUT_DIR has no checkpoint."""

        def prepare() -> Job | None:
            newest = RunFolder(self.settings["OUTPUT_DIR"]).newest_whole_checkpoint()
            if newest is None:
                return None
            return resumed_job(self.request, self._for_training(), self.comm, *newest)

        with showing_messages():
            return self.comm.run_on_main(prepare)

    def tested(self, name: str) -> tuple[CfgNode, Dataset, Comm]:
        """Reads a dataset that a trained model is to be scored on, and fits the config to it."""
        settings = self.settings
        task = task_of(settings.cfg)
        classes = settings["MODEL.CLASS_NAMES"] or None
        dataset = read_validation_set(self.request, settings, name, classes)
        key, count = task.config.num_classes(settings.cfg)
        if not classes and count != len(dataset.classes):
            raise InputError(
                f"{key} is {count}, but {name} has {len(dataset.classes)} classes. Name the "
                "model's classes in order in MODEL.CLASS_NAMES."
            )
        check_files(task, dataset, settings["DATALOADER.SKIP_BAD"])
        settings = adopt_data(settings, dataset.classes, dataset, None, [dataset])
        task.data.require_fit(settings.cfg, dataset)
        return settings.cfg, dataset, self.comm

    def _for_training(self) -> Settings:
        """A run's config repeats that run, unless the script gives it other data or weights."""
        settings = self.settings
        cfg = settings.cfg
        values = {"MODEL.TRAINED_WEIGHTS": "", "MODEL.INITIAL_WEIGHTS": "", "FORMAT_VERSION": 0}
        has_own_data = self.sources["DATASETS.TRAIN"].origin is Origin.COMMAND_LINE
        if cfg.MODEL.WEIGHTS == cfg.MODEL.TRAINED_WEIGHTS and not has_own_data:
            values["MODEL.WEIGHTS"] = cfg.MODEL.INITIAL_WEIGHTS
        if self.sources["MODEL.DEVICE"].origin <= Origin.RUN:  # detectron2's default is "cuda".
            values["MODEL.DEVICE"] = "auto"
        return check_training(complete(settings.changed(values), training=True), self.comm)
