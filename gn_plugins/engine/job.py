"""A run whose config, data and model have been prepared and checked."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from detectron2.config import CfgNode
from detectron2.data.transforms import Augmentation
from detectron2.engine import HookBase
from fvcore.common.param_scheduler import ParamScheduler
from torch import nn

from ..data.dataset import Dataset
from ..data.training_files import TrainingFiles
from ..tasks import Task, task_of
from .checkpoint import Pace, TrainerState
from .distributed import Comm


@dataclass
class Job:
    """A run that is ready to be trained.

    Attributes:
        cfg: The final config.
        model: The model, which is on the CPU until a trainer takes it.
        train: The files to train on.
        validation: The datasets to score, in the order of DATASETS.TEST.
        repeats: How often each training record is drawn in an epoch.
        micro_batch: How many samples a process takes at a time.
        files: What every checkpoint remembers of the training files.
        state: The trainer's state from a checkpoint. None for a new run.
        extra_augmentations: Augmentations that follow the config's.
        augmentations: Those of a Python config. With None they follow from ``cfg``.
        lr_multiplier: The schedule of a Python config. With None it follows from ``cfg``.
        minutes: The --minutes that the run began with.
        pace: If it is given, the run ends by the clock, and SOLVER.MAX_ITER is only a plan.
        comm: This process's place in the run.
        hooks: Those that were given in Python, which follow the config's.
    """

    cfg: CfgNode
    model: nn.Module
    train: Dataset
    validation: list[Dataset]
    repeats: list[float]
    micro_batch: int
    files: TrainingFiles
    state: TrainerState | None = None
    extra_augmentations: Sequence[Augmentation] = ()
    augmentations: Sequence[Augmentation] | None = None
    lr_multiplier: ParamScheduler | None = None
    minutes: float | None = None
    pace: Pace | None = None
    comm: Comm = field(default_factory=Comm)
    hooks: Sequence[HookBase] = ()

    def __deepcopy__(self, memo: dict) -> "Job":
        return self  # A clone of the trainer's config still belongs to this run.

    @property
    def task(self) -> Task:
        return task_of(self.cfg)

    @property
    def device(self) -> torch.device:
        return self.comm.device(self.cfg.MODEL.DEVICE)

    @property
    def first_step(self) -> int:
        return self.state.steps_done if self.state else 0


def names_of(parts: Sequence[object]) -> list[str]:
    """Returns the name of each function, or of each other object's class."""
    return [getattr(part, "__name__", type(part).__name__) for part in parts]
