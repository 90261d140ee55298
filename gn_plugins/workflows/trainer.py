"""The one trainer, for every task, under the command and in a user's own script."""

import logging
import weakref
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.engine import DefaultTrainer, HookBase, TrainerBase, hooks
from detectron2.evaluation import DatasetEvaluator
from detectron2.modeling import build_model
from detectron2.solver import LRMultiplier, build_lr_scheduler
from detectron2.utils.events import EventStorage, EventWriter
from torch import nn

from ..config import changed
from ..config.optimizer import build_optimizer
from ..config.serving import LOADER_KEYS, TEST_KEYS, refuse_unserved, serve
from ..config.validate import require_known_sampler
from ..data.dataset import Dataset
from ..engine.batch_statistics import renorm_layers, share_statistics
from ..engine.checkpoint import StateDict
from ..engine.checkpointer import RunCheckpointer
from ..engine.devices import torch_settings
from ..engine.distributed import Comm
from ..engine.hooks.checkpoints import Checkpoints, FinalModel
from ..engine.hooks.clock import Clock
from ..engine.hooks.data_wait import DataWait
from ..engine.hooks.interruptions import Interruptions
from ..engine.hooks.monitor import Monitor
from ..engine.hooks.schedule import Schedule, set_rates
from ..engine.hooks.validation import Validation
from ..engine.hooks.writers import Board, MetricsFile, ProgressBar
from ..engine.inference import Evaluator, build_test_loader, by_dataset, run_evaluator
from ..engine.job import Job
from ..engine.loader import TrainLoader
from ..engine.run_folder import RunFolder
from ..engine.step import TrainStep
from ..engine.threads import sharing_cores
from ..errors import Diverged, InputError, capped
from ..extensions import HOOKS, registered
from ..messages import showing_messages
from ..modeling.batched.statistics import LOG_PERIOD
from ..modeling.regroup import regroup
from ..signals import handling_signals
from .preparation import load_initial_weights
from .script import Script
from .show import show_evaluations

logger = logging.getLogger(__name__)


class Trainer(DefaultTrainer):
    """A ``DefaultTrainer`` that obeys all of the plugin's keys, for any of its models.

    Override its ``build_*`` methods and ``test`` as you would detectron2's.

    Args:
        cfg: A config that has been through ``add_gn_config``. It is not changed.
        job: The command's own preparation, in place of one from ``cfg``.

    Attributes:
        cfg: The config with what the data and the weights have added, such as the classes.
        model: The model itself, also when there are several processes.
        max_iter: The run's length. With --minutes it is an estimate until the last step.
        steps_done: The number of optimizer steps so far, also before a resume.
    """

    def __init__(self, cfg: CfgNode, job: Job | None = None) -> None:
        # DefaultTrainer's own would change the batch with the number of processes.
        TrainerBase.__init__(self)
        self._script = None
        if job is None:
            self._script = Script(cfg, self.build_model)
            job = self._script.new_job()
        self.job = job
        self.comm = job.comm
        self.folder = RunFolder(job.cfg.OUTPUT_DIR)
        self.set_config(job.cfg)
        model = job.model.to(job.device)
        optimizer = self.build_optimizer(self.cfg, model)
        if isinstance(optimizer, torch.optim.SGD):
            refuse_unserved(job.cfg, ["SOLVER.OPTIMIZER"], "gn_plugins.Trainer's build_optimizer")
        self._trainer = TrainStep(job, self.build_train_loader(self.cfg), optimizer)
        self._renorm_layers = renorm_layers(model)
        self.checkpointer = RunCheckpointer(weakref.proxy(self))
        self.interruptions = Interruptions()
        self.validation = Validation()
        self.own_hooks = [
            *(build(job.cfg) for build in registered(HOOKS, job.cfg.HOOKS)),
            *job.hooks,
        ]
        self._go_to_first_step()
        self.register_hooks(self.build_hooks())

    def set_config(self, cfg: CfgNode) -> None:
        """Takes the run's config. ``self.cfg`` carries the job to detectron2's class methods."""
        self.job.cfg = cfg
        self.cfg = cfg.clone()
        vars(self.cfg)["job"] = self.job

    def _go_to_first_step(self) -> None:
        job = self.job
        self.scheduler = self.build_lr_scheduler(self.cfg, self.optimizer)
        self.iter = self.start_iter = self.steps_done = job.first_step
        self.max_iter = job.cfg.SOLVER.MAX_ITER
        if job.pace:
            self.max_iter = self.steps_done + max(job.pace.steps_left(), 1)
        if job.state:
            self._trainer.load_state(job.state.optimizer, job.state.scaler)

    def resume_or_load(self, resume: bool = True) -> None:
        """Resumes from the newest checkpoint in OUTPUT_DIR, or else loads MODEL.WEIGHTS.

        BN weights for a GN model are converted on the training data.

        Args:
            resume: Whether to look for a checkpoint. Without it, ``train`` refuses a used folder.
        """
        script = self._script
        if script is None:  # The command has done this, before it planned the run's length.
            return
        resumed = script.resumed_job() if resume else None
        if resumed:
            self.model.load_state_dict(resumed.model.state_dict())
            vars(self.job).update(vars(resumed), model=self.model, comm=self.comm)
            self.set_config(resumed.cfg)
            self._go_to_first_step()
            return

        def load() -> StateDict:
            with showing_messages():
                load_initial_weights(self.job, script.weights)
            return {name: tensor.cpu() for name, tensor in self.model.state_dict().items()}

        self.model.load_state_dict(self.comm.run_on_main(load))

    @classmethod
    def build_model(cls, cfg: CfgNode) -> nn.Module:
        """Builds the config's model, in which your own parts obey MODEL.GN too."""
        model = build_model(cfg)
        regroup(model, cfg)
        return model

    @classmethod
    def build_optimizer(cls, cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
        """Builds the optimizer that SOLVER.OPTIMIZER names."""
        return build_optimizer(cfg, model)

    @classmethod
    def build_lr_scheduler(cls, cfg: CfgNode, optimizer: torch.optim.Optimizer) -> Any:
        """Builds detectron2's schedule, or that of the command's Python config."""
        job = vars(cfg).get("job")
        if job and job.lr_multiplier:
            return LRMultiplier(optimizer, job.lr_multiplier, cfg.SOLVER.MAX_ITER)
        # Since 0.6, detectron2 divides by the rate. The optimizer has its own.
        nonzero = changed(cfg, {"SOLVER.BASE_LR": cfg.SOLVER.BASE_LR or 1})
        return build_lr_scheduler(nonzero, optimizer)

    @classmethod
    def build_train_loader(cls, cfg: CfgNode) -> Iterable:
        """Returns a loader of this process's part of each batch, as lists of samples."""
        require_known_sampler(cfg)
        job = vars(cfg).get("job")
        if job is None:
            job = Script(cfg, cls.build_model).new_job()
            cfg = job.cfg
        return TrainLoader(CfgNode(cfg), job)

    @classmethod
    def build_test_loader(cls, cfg: CfgNode, dataset_name: str) -> Iterable:
        """Returns a loader of this process's share of a dataset, as lists of samples."""
        return build_test_loader(*_tested(cfg, dataset_name))

    @classmethod
    def build_evaluator(cls, cfg: CfgNode, dataset_name: str) -> DatasetEvaluator:
        """Returns the evaluator of the config's task, which ``test`` runs."""
        return Evaluator(*_tested(cfg, dataset_name))

    @classmethod
    def test(
        cls,
        cfg: CfgNode,
        model: nn.Module,
        evaluators: DatasetEvaluator | Sequence[DatasetEvaluator] | None = None,
    ) -> dict:
        """Scores a model on DATASETS.TEST, with tiles, clips and the like as the config says.

        Args:
            cfg: The model's config.
            model: On this process's device.
            evaluators: One for each dataset, in place of those from ``build_evaluator``.

        Returns:
            The scores by kind and name. With several datasets, those of each by its name.
        """
        names = cfg.DATASETS.TEST
        if isinstance(evaluators, DatasetEvaluator):
            evaluators = [evaluators]
        serve(model, TEST_KEYS)
        results = []
        for name, evaluator in zip(names, evaluators or [None] * len(names), strict=True):
            loader = cls.build_test_loader(cfg, name)
            evaluator = evaluator or cls.build_evaluator(cfg, name)
            if not isinstance(evaluator, Evaluator) and name in DatasetCatalog:
                DatasetCatalog.get(name)  # Only this tells the metadata the categories' ids.
                _require_same_classes(cfg, name)
            results.append(run_evaluator(cfg, model, loader, evaluator))
        return by_dataset(names, results)

    def build_writers(self) -> list[EventWriter]:
        """Returns the writers of metrics.json and of TensorBoard's events."""
        return [MetricsFile(self), Board(self)]

    def build_hooks(self) -> list[HookBase]:
        """Returns the trainer's hooks. As in detectron2, the main process's last is the writer."""
        first: list[HookBase] = [Clock(), Schedule(), DataWait()]
        last = []
        if self.comm.is_main_process:
            writers = self.build_writers()
            first += [ProgressBar(), *(own for own in writers if isinstance(own, HookBase))]
            period = min(self.cfg.TEST.EVAL_PERIOD or LOG_PERIOD, LOG_PERIOD)
            last.append(hooks.PeriodicWriter(writers, period))
        return [
            *first,
            FinalModel(),
            self.validation,
            *self.own_hooks,
            Monitor(self.cfg.MONITOR.PERIOD),
            self.interruptions,
            Checkpoints(),
            *last,
        ]

    @property
    def finished(self) -> bool:
        return self.steps_done == self.max_iter

    @property
    def has_ended(self) -> bool:
        """Whether the loop is over, and not by an error in the last step's hooks."""
        return self.iter == self.max_iter

    def at_end_of(self, period: int) -> bool:
        """Whether the steps done are a multiple of ``period``. They never are of 0."""
        return period > 0 and self.steps_done % period == 0

    def train(self) -> dict:
        """Takes the steps that are left, and returns the final model's scores as ``test`` does.

        On Ctrl-C or SIGTERM it saves, and raises ``KeyboardInterrupt``.
        """
        job = self.job
        cfg = job.cfg
        with ExitStack() as claims:
            if self.comm.is_main_process:
                claims.enter_context(showing_messages())
            if self._script:
                taken = self.folder.taken(cfg, resumes=job.state is not None)
                self.comm.run_on_main(lambda: claims.enter_context(taken))
            logger.info(
                f"Training on {len(job.train.records)} files of {len(job.train.classes)} classes "
                f"({capped(job.train.classes)}): {self.max_iter} steps, "
                f"batch size {cfg.SOLVER.IMS_PER_BATCH}, learning rate {cfg.SOLVER.BASE_LR:g}, "
                f"micro-batch {job.micro_batch} on {self.comm.world_size} x {cfg.MODEL.DEVICE}."
            )
            with torch_settings(cfg), EventStorage(self.start_iter) as self.storage:
                self._train_until_finished()
            if self._script and self.comm.is_main_process:
                show_evaluations(self.validation.evaluations)
        # detectron2's own hooks leave them there.
        return getattr(self, "_last_eval_results", self.validation.results)

    def _train_until_finished(self) -> None:
        """``TrainerBase.train``, for a length that may change."""
        signals = handling_signals(self.interruptions.note_signal)
        try:
            with signals if self.interruptions in self._hooks else nullcontext():
                self.before_train()
                for _ in sharing_cores(iter(lambda: self.finished, True)):
                    self.before_step()
                    self.run_step()
                    self.steps_done = self.iter + 1
                    self.after_step()
                    self.iter += 1
        except Diverged as error:
            raise self.folder.set_aside_diverged(error) from None
        except Exception:
            logger.debug(f"Step {self.iter} has failed.", exc_info=True)  # For log.txt.
            raise
        finally:
            self._trainer.close()
            self.after_train()

    def before_train(self) -> None:
        super().before_train()
        self.checkpointer.restore_states()
        set_rates(self.optimizer, self.scheduler)

    def run_step(self) -> None:
        super().run_step()
        if self.iter == self.start_iter and "failed" not in self._trainer.samples[0]:
            refuse_unserved(self.cfg, LOADER_KEYS, "gn_plugins.Trainer's build_train_loader")
            for name in self.cfg.DATASETS.TRAIN:
                _require_same_classes(self.cfg, name)
        # Or a resumed run would go another way.
        share_statistics(self._renorm_layers, self._trainer.gradient_group)


def _tested(cfg: CfgNode, name: str) -> tuple[CfgNode, Dataset, Comm]:
    """Returns the config, a dataset of the run or else a newly read one, and this process."""
    job = vars(cfg).get("job")
    if job is None or name not in job.cfg.DATASETS.TEST:
        return Script(cfg).tested(name)
    return CfgNode(cfg), job.validation[job.cfg.DATASETS.TEST.index(name)], job.comm


def _require_same_classes(cfg: CfgNode, name: str) -> None:
    """detectron2's own loaders and evaluators number the classes as the metadata does."""
    ours = list(cfg.MODEL.CLASS_NAMES)
    theirs = list(MetadataCatalog.get(name).get("thing_classes", ours))
    if ours and theirs != ours:
        raise InputError(
            f"The model's classes are {capped(ours)}, but a loader or evaluator of detectron2's "
            f"takes them for {name}'s: {capped(theirs)}. Use gn_plugins.Trainer's, which match "
            "classes by name."
        )
