"""The folder of one run: its lock, its log and its checkpoints."""

import errno
import fcntl
import io
import logging
import math
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from detectron2.config import CfgNode

from ..analysis.json_lines import read_steps
from ..analysis.monitor_file import FILE_NAME as MONITOR_FILE
from ..config.yaml_file import read_settings
from ..errors import DamagedFile, Diverged, InputError
from ..files import Json, replacing, require_folder
from .checkpoint import Checkpoint, dump_run_config, upgrade_run_config
from .results_folder import result_files

logger = logging.getLogger(__name__)

# Weights have diverged if their loss is this many times the first step's, taken as at least 1.
_DIVERGED_FACTOR = 10


class RunFolder:
    """The paths of a run's files, and the rules for writing them. ``path`` need not exist yet."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.json"
        self.monitor = self.path / MONITOR_FILE
        self.log = self.path / "log.txt"
        self.final = self.path / "model_final.pth"
        self.best = self.path / "model_best.pth"

    def checkpoint(self, step: int) -> Path:
        """Returns the path for the checkpoint after ``step``, counted from 0 as in detectron2."""
        return self.path / f"model_{step:07}.pth"

    def checkpoints(self) -> list[Path]:
        """Returns the checkpoints to resume from, newest first."""
        paths = self._periodic_checkpoints()
        if self.final.exists():
            paths.insert(0, self.final)
        return paths

    def _periodic_checkpoints(self) -> list[Path]:
        paths = self.path.glob("model_*.pth")
        numbered = [path for path in paths if re.fullmatch(r"model_\d+", path.stem)]
        return sorted(numbered, key=_steps_in, reverse=True)

    def reopen(self, done: int) -> Path:
        """Makes the final model, after ``done`` steps, a periodic checkpoint.

        Returns:
            The path of a copy of it, which is never pruned.
        """
        kept = self.path / f"model_final_{done}_steps.pth"
        with self.final.open("rb") as final, replacing(kept) as copy:
            shutil.copyfileobj(final, copy)
        self.final.replace(self.checkpoint(done - 1))
        return kept

    @contextmanager
    def claimed(self, resume: bool) -> Iterator[None]:
        """Locks the folder for one run, and logs to it. The lock ends with the process.

        Args:
            resume: Whether the folder may already hold a run.
        """
        created = [path for path in (self.path, *self.path.parents) if not path.exists()]
        with self._locked() as lock_file:
            if not self.checkpoints():
                self._require_nothing_to_lose()
            if not resume and (self.config.exists() or self.checkpoints()):
                raise InputError(
                    f"{self.path} already holds a run. Add --resume, or choose another --out."
                )
            try:
                with _logging_to(self.log):
                    yield
            finally:
                if created and not self.config.exists():
                    with suppress(OSError):
                        self.log.unlink(missing_ok=True)
                        lock_file.unlink()
                        for path in created:
                            path.rmdir()

    @contextmanager
    def taken(self, cfg: CfgNode, resumes: bool) -> Iterator[None]:
        """Like ``claimed``, for a script, whose own setup may have written a config and a log."""
        with self._locked():
            if not resumes and (self.checkpoints() or self.best.exists()):
                raise InputError(
                    f"{self.path} already holds a run. Call resume_or_load(resume=True), or "
                    "choose another OUTPUT_DIR."
                )
            self.save_config(cfg)
            with _logging_to(self.log):
                yield

    @contextmanager
    def _locked(self) -> Iterator[Path]:
        require_folder(self.path)
        lock_file = self.path / ".lock"
        with lock_file.open("a") as lock:
            try:
                # Loader workers may outlive a kill, and would inherit a lock taken with flock.
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    raise InputError(f"Another run is training in {self.path}.") from None
                logger.info(
                    f"{self.path} cannot be locked here, so nothing stops a second run in it."
                )
            yield lock_file

    def _require_nothing_to_lose(self) -> None:
        """A run without a checkpoint starts over, and may replace only what it wrote itself."""
        is_ours = False
        if self.config.is_file():
            is_ours = "FORMAT_VERSION" in upgrade_run_config(read_settings(self.config))
        if self.best.exists() and not any(self.path.glob("*.diverged")):
            raise InputError(
                f"{self.path} has no checkpoint to resume from, and a new start would replace "
                f"{self.best.name}. Choose another --out. To start from it, also add: "
                f"--weights {self.best}"
            )
        taken = result_files(self.path)
        if not is_ours:
            taken = [*filter(Path.exists, (self.config, self.metrics, self.monitor)), *taken]
        if taken:
            raise InputError(
                f"A new run in {self.path} would replace its {taken[0].name}. Choose another --out."
            )

    def newest_whole_checkpoint(self) -> tuple[Path, Checkpoint] | None:
        """Returns the newest undamaged checkpoint with its path, or None if the run has none."""
        damaged = []
        for path in self.checkpoints():
            try:
                checkpoint = Checkpoint.load(path)
            except DamagedFile:
                logger.warning(f"{path.name} is damaged, so the checkpoint before it is used.")
                damaged.append(path)
                continue
            if checkpoint.trainer is None:
                raise InputError(
                    f"{path} has no gn-plugins training state. "
                    "Give it as --weights, with another --out."
                )
            for bad in damaged:  # Out of the way, so that it never counts as the newest again.
                bad.replace(bad.with_suffix(".damaged"))
            return path, checkpoint
        if damaged:
            raise InputError(
                f"Every checkpoint in {self.path} is damaged, so the run cannot be resumed."
            )
        return None

    def save_config(self, cfg: CfgNode) -> None:
        """Writes config.yaml."""
        with replacing(self.config) as file:
            file.write(dump_run_config(cfg, self.final).encode())

    def save(self, path: Path, checkpoint: Checkpoint, extra: Json | None = None) -> None:
        """Writes ``checkpoint`` whole or not at all, with any ``extra`` keys."""
        # On a full disk, torch.save would turn the OSError into an obscure error of its own.
        buffer = io.BytesIO()
        torch.save((extra or {}) | checkpoint.to_dict(), buffer)
        try:
            if self.metrics.exists():  # Or a power cut could lose steps that the checkpoint has.
                with self.metrics.open("rb") as lines:
                    os.fsync(lines.fileno())
            with replacing(path) as file:
                file.write(buffer.getbuffer())
            if path != self.best:  # detectron2's own tools resume from this file.
                with replacing(self.path / "last_checkpoint") as file:
                    file.write(path.name.encode())
        except OSError as error:
            raise InputError(
                f"{path} could not be written: {error.strerror}. Earlier checkpoints are intact; "
                "free some space and add --resume."
            ) from None

    def prune(self, keep: int) -> None:
        """Deletes all periodic checkpoints but the ``keep`` newest."""
        for path in self._periodic_checkpoints()[keep:]:
            path.unlink()

    def set_aside_diverged(self, error: Diverged) -> Diverged:
        """Renames the checkpoints from which the run would diverge again.

        Returns:
            ``error``, with advice on how to go on.
        """
        lines = read_steps(self.metrics)
        losses = {line["iteration"]: line["total_loss"] for line in lines if "total_loss" in line}
        first_loss = next(iter(losses.values()), 0)
        limit = _DIVERGED_FACTOR * max(first_loss, 1)
        start = "start over"
        renamed = 0
        for path in self.checkpoints():
            if losses.get(_steps_in(path), math.inf) <= limit:  # The first loss of its weights.
                start = f"continue from {path.name}"
                break
            with suppress(FileNotFoundError):  # Another process of the run may be here too.
                path.replace(path.with_suffix(".diverged"))
            renamed += 1
        details = error.details
        if renamed:
            details += f" {renamed} checkpoints had already diverged, and now end in .diverged."
        details += f" To {start}, lower SOLVER.BASE_LR and add --resume."
        return Diverged(error.finding, details)


@contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(name)s: %(message)s"))
    logging.getLogger().addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)
        with suppress(OSError):
            handler.close()


def _steps_in(checkpoint: Path) -> int:
    return int(checkpoint.stem.removeprefix("model_")) + 1
