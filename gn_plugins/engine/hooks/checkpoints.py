"""Writes a run's checkpoints and its final model."""

import io
import logging
import pickle
from collections.abc import Sequence
from pathlib import Path

import torch
from detectron2.engine import HookBase

from ...config import flatten
from ...errors import Diverged
from ...files import Json
from ...weights.provenance import describe
from ..batch_statistics import has_precise_bn
from ..checkpoint import Checkpoint, TrainerState
from ..job import names_of

logger = logging.getLogger(__name__)

# One to resume from, and one in case that is damaged or has diverged.
_KEPT_UNTIL_THE_END = 2


class Checkpoints(HookBase):
    """Writes the checkpoints.

    Args:
        hooks: The user's hooks. Each one's ``state_dict`` is saved too, and loaded on a resume.
    """

    def __init__(self, hooks: Sequence[HookBase]) -> None:
        names = names_of(hooks)
        self.hooks = {}
        for index, name in enumerate(names):
            self.hooks[f"{name} {names[:index].count(name)}"] = hooks[index]

    def before_train(self) -> None:
        self.saved_steps = self.trainer.steps_done
        state = self.trainer.job.state
        for name, hook in self.hooks.items():
            if state and name in state.hooks:
                hook.load_state_dict(state.hooks[name])

    def after_step(self) -> None:
        trainer = self.trainer
        # Only a checkpoint knows how much time a run has.
        has_begun_timed = trainer.job.pace and trainer.steps_done == 1
        is_due = has_begun_timed or trainer.at_end_of(trainer.cfg.SOLVER.CHECKPOINT_PERIOD)
        if is_due and not trainer.finished:
            self.save()

    def save(self) -> None:
        """Saves the latest step once. Call it before slow work, as a kill follows SIGTERM soon."""
        steps = self.trainer.steps_done
        if self.saved_steps != steps:
            self.write(self.trainer.folder.checkpoint(steps - 1))

    def write(self, path: Path) -> None:
        """Writes a checkpoint to resume from. Every process must call it."""
        trainer = self.trainer
        job = trainer.job
        trainer.metrics.read_losses()  # Nothing is saved past a loss that is not finite.

        def write() -> None:
            trainer.metrics.sync()
            hook_states = {name: _plain_state(hook) for name, hook in self.hooks.items()}
            checkpoint = self._model_checkpoint()
            checkpoint.trainer = TrainerState(
                steps_done=trainer.steps_done,
                settings=flatten(trainer.cfg),
                optimizer=trainer.train_step.optimizer_state(),
                scaler=trainer.train_step.scaler.state_dict(),
                failed=trainer.interruptions.failed,
                epoch_scores=trainer.validation.epoch_scores,
                augmentations=names_of(job.extra_augmentations),
                hooks={name: state for name, state in hook_states.items() if state},
                minutes=job.minutes,
                pace=job.pace and vars(job.pace),
            )
            trainer.folder.save(path, checkpoint)
            keep = trainer.cfg.SOLVER.KEEP_CHECKPOINTS
            if path != trainer.folder.final:
                keep = keep or _KEPT_UNTIL_THE_END
            trainer.folder.prune(keep)

        trainer.comm.run_on_main(write)  # The others wait, so that none exits and ends the save.
        self.saved_steps = trainer.steps_done

    def write_best(self) -> None:
        """Writes model_best.pth, which has no state to resume from."""
        folder = self.trainer.folder
        folder.save(folder.best, self._model_checkpoint())

    def _model_checkpoint(self) -> Checkpoint:
        job = self.trainer.job
        tensors = job.model.state_dict()
        for name, tensor in tensors.items():
            tensors[name] = tensor.cpu()
            if not tensors[name].isfinite().all():
                raise Diverged(
                    f"{name} is not finite after step {self.trainer.steps_done - 1}",
                    ", so it was not saved.",
                )
        record = describe(job.cfg, job.model, job.task.config.recorded_keys(job.cfg))
        return Checkpoint(tensors, record, flatten(job.cfg), job.files)


class FinalModel(HookBase):
    """Writes model_final.pth, so that the hooks after it find that file in ``after_train``."""

    def after_train(self) -> None:
        trainer = self.trainer
        if not trainer.finished or trainer.iter < trainer.max_iter:  # An error has ended the loop.
            return
        if has_precise_bn(trainer.cfg, trainer.model):
            trainer.checkpoints.save()
        trainer.validation.update_bn_statistics()
        trainer.checkpoints.write(trainer.folder.final)


def _plain_state(hook: HookBase) -> Json:
    """A checkpoint that held other objects could not be opened without running code."""
    state = hook.state_dict()
    buffer = io.BytesIO()
    try:
        torch.save(state, buffer)
        return torch.load(io.BytesIO(buffer.getbuffer()), "cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError):
        logger.warning(
            f"The state of {type(hook).__name__} is not saved. Use only tensors and plain data."
        )
        return {}
