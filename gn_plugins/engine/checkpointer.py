"""detectron2's checkpointer, for files that are written whole and that run no code when read."""

import io
import logging
import os
import pickle
from pathlib import Path
from typing import Any

import torch
from detectron2.checkpoint import DetectionCheckpointer

from ..config import flatten
from ..errors import Diverged
from ..files import Json
from ..weights.describe import describe
from ..weights.load import load_weights
from .checkpoint import Checkpoint, TrainerState, read_weights
from .job import names_of

logger = logging.getLogger(__name__)

# One to resume from, and one in case that is damaged or has diverged.
_KEPT_UNTIL_THE_END = 2


class RunCheckpointer(DetectionCheckpointer):
    """Saves a trainer's model, with the states of its optimizer, its hooks and any checkpointables.

    Attributes:
        keeps_best: False once a hook of the user's has taken over model_best.pth.
    """

    def __init__(self, trainer: Any) -> None:
        super().__init__(
            trainer.model, trainer.cfg.OUTPUT_DIR, save_to_disk=trainer.comm.is_main_process
        )
        self.trainer = trainer
        self.keeps_best = True
        self._saved_steps = -1

    def load(self, path: str, checkpointables: list[str] | None = None) -> Json:
        """Loads a model's weights in any known format. Only a resume loads the states."""
        if path:
            weights = read_weights(os.fspath(path))
            for line in load_weights(self.model, weights, self.trainer.cfg, evaluating=False):
                logger.info(line)
        return {}

    def save(self, name: str, **extra: Any) -> None:
        """Writes NAME.pth, with ``extra`` among its keys. The main process may call it alone."""
        if self.save_to_disk:
            path = Path(self.trainer.folder.path, f"{name}.pth")
            self.keeps_best &= path != self.trainer.folder.best
            self._write(path, extra)

    def save_best(self) -> None:
        """Writes model_best.pth, which has no state to resume from."""
        if self.keeps_best:
            self.trainer.folder.save(self.trainer.folder.best, self._model_checkpoint())

    def save_step(self, path: Path | None = None) -> None:
        """Saves the latest step, and deletes old checkpoints. Every process must call it."""
        trainer = self.trainer
        folder = trainer.folder
        keep = trainer.cfg.SOLVER.KEEP_CHECKPOINTS
        if path is None:
            path = folder.checkpoint(trainer.steps_done - 1)
            keep = keep or _KEPT_UNTIL_THE_END

        def write() -> None:
            self._write(path, {})
            folder.prune(keep)

        trainer.comm.run_on_main(write)  # The others wait, so that none exits and ends the save.
        self._saved_steps = trainer.steps_done

    def is_behind_hooks(self) -> bool:
        """Whether this step was saved before the user's hooks had seen it."""
        return self._saved_steps == self.trainer.steps_done and bool(self.trainer.own_hooks)

    def restore_states(self) -> None:
        """Gives each hook and checkpointable the state that a resumed run has saved for it."""
        state = self.trainer.job.state
        for name, part in self._stateful().items():
            if state and name in state.hooks:
                part.load_state_dict(state.hooks[name])

    def _stateful(self) -> dict[str, Any]:
        hooks = self.trainer._hooks
        names = names_of(hooks)
        numbered = [f"{name} {names[:index].count(name)}" for index, name in enumerate(names)]
        return dict(zip(numbered, hooks, strict=True)) | self.checkpointables

    def _write(self, path: Path, extra: Json) -> None:
        trainer = self.trainer
        job = trainer.job
        states = {name: _plain_state(part) for name, part in self._stateful().items()}
        checkpoint = self._model_checkpoint()
        checkpoint.trainer = TrainerState(
            steps_done=trainer.steps_done,
            settings=flatten(job.cfg),
            optimizer=trainer._trainer.optimizer_state(),
            scaler=trainer._trainer.scaler.state_dict(),
            failed=trainer.interruptions.failed,
            epoch_scores=trainer.validation.epoch_scores,
            augmentations=names_of(job.extra_augmentations),
            hooks={name: state for name, state in states.items() if state},
            minutes=job.minutes,
            pace=job.pace and vars(job.pace),
        )
        trainer.folder.save(path, checkpoint, {"iteration": trainer.steps_done - 1, **extra})

    def _model_checkpoint(self) -> Checkpoint:
        job = self.trainer.job
        tensors: Any = job.model.state_dict()
        for name, tensor in tensors.items():
            tensors[name] = tensor.cpu()
            if not tensors[name].isfinite().all():
                raise Diverged(
                    f"{name} is not finite after step {self.trainer.steps_done - 1}",
                    ", so it was not saved.",
                )
        record = describe(job.cfg, job.model, job.task.config.recorded_keys(job.cfg))
        # There, a model finds it under detectron2's own checkpointer too.
        tensors._metadata.get("backbone", {})["gn_plugins"] = record
        return Checkpoint(tensors, record, flatten(job.cfg), job.files)


def _plain_state(part: Any) -> Json:
    """A checkpoint that held other objects could not be opened without running code."""
    state = part.state_dict()
    if not state:
        return {}
    buffer = io.BytesIO()
    try:
        torch.save(state, buffer)
        return torch.load(io.BytesIO(buffer.getbuffer()), "cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError):
        logger.warning(
            f"The state of {type(part).__name__} is not saved. Use only tensors and plain data."
        )
        return {}
