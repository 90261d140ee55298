"""All that a trainer is given. Nothing in it is still to be decided."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from detectron2.config import CfgNode
from torch import nn

from ..data.dataset import Dataset
from ..data.training_files import TrainingFiles
from ..tasks import Task, task_of
from .checkpoint import TrainerState


@dataclass
class Job:
    cfg: CfgNode
    model: nn.Module
    train: Dataset
    validation: list[Dataset]
    # How often each record is drawn in an epoch.
    repeats: list[float]
    micro_batch: int
    # What every checkpoint remembers of the training files.
    files: TrainingFiles
    # The trainer's state from a checkpoint. None for a new run.
    state: TrainerState | None = None
    extra_augmentations: Sequence[Any] = ()
    # A Python config brings these two. With None they follow from the keys.
    augmentations: Sequence[Any] | None = None
    lr_multiplier: Any = None
    # The --minutes that the run's length was fitted to when it began.
    minutes: float | None = None

    @property
    def task(self) -> Task:
        return task_of(self.cfg)


def names_of(parts: Sequence[Any]) -> list[str]:
    return [getattr(part, "__name__", type(part).__name__) for part in parts]
