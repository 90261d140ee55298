"""The folder of one run: its lock, its log and its checkpoints."""

import errno
import fcntl
import io
import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from detectron2.config import CfgNode

from ..analysis.monitor_file import FILE_NAME as MONITOR_FILE
from ..config.yaml_file import read_settings
from ..errors import DamagedFile, InputError
from ..files import replacing, require_folder
from .checkpoint import Checkpoint, dump_run_config, upgrade_run_config
from .results_folder import result_files

logger = logging.getLogger(__name__)


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.json"
        self.monitor = self.path / MONITOR_FILE
        self.log = self.path / "log.txt"
        self.final = self.path / "model_final.pth"
        self.best = self.path / "model_best.pth"

    def checkpoint(self, step: int) -> Path:
        """Named like detectron2's, by the last step taken, counted from 0."""
        return self.path / f"model_{step:07}.pth"

    def checkpoints(self) -> list[Path]:
        """Those to resume from, newest first."""
        numbered = [
            path for path in self.path.glob("model_*.pth") if re.fullmatch(r"model_\d+", path.stem)
        ]
        numbered.sort(key=self.steps_in, reverse=True)
        return [self.final, *numbered] if self.final.exists() else numbered

    def steps_in(self, checkpoint: Path) -> int:
        return int(checkpoint.stem.removeprefix("model_")) + 1

    def reopen(self, done: int) -> Path:
        """Make the final model a periodic checkpoint, and return a copy of it that is never pruned."""
        kept = self.path / f"model_final_{done}_steps.pth"
        with self.final.open("rb") as final, replacing(kept) as copy:
            shutil.copyfileobj(final, copy)
        self.final.replace(self.checkpoint(done - 1))
        return kept

    @contextmanager
    def claimed(self, resume: bool) -> Iterator[None]:
        """Hold the folder for one training run, with its log open. The lock ends with the process."""
        created = [path for path in (self.path, *self.path.parents) if not path.exists()]
        require_folder(self.path)
        lock_file = self.path / ".lock"
        with lock_file.open("a") as lock:
            try:
                # Unlike flock, this kind is not inherited by loader workers, which may outlive a kill.
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    raise InputError(f"Another run is training in {self.path}.") from None
                logger.info(
                    f"{self.path} cannot be locked here, so nothing stops a second run in it."
                )
            if not self.checkpoints():
                self._require_nothing_to_lose()
            if not resume and (self.config.exists() or self.checkpoints()):
                raise InputError(
                    f"{self.path} already holds a run. Add --resume, or choose another --out."
                )
            # Up to 0.3.0 these were plain files, and only a run writes checkpoints.
            for leftover in self.path.glob(".model_*.partial"):
                leftover.unlink()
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

    def _require_nothing_to_lose(self) -> None:
        """Without a checkpoint a run starts over, which may replace only what its own first steps wrote."""
        ours = self.config.is_file() and "FORMAT_VERSION" in upgrade_run_config(
            read_settings(self.config)
        )
        if self.best.exists() and not any(self.path.glob("*.diverged")):
            raise InputError(
                f"{self.path} has no checkpoint to resume from, and a new start would replace "
                f"{self.best.name}. Choose another --out. To start from it, also add: --weights {self.best}"
            )
        own = (
            []
            if ours
            else [path for path in (self.config, self.metrics, self.monitor) if path.exists()]
        )
        if taken := own + result_files(self.path):
            raise InputError(
                f"A new run in {self.path} would replace its {taken[0].name}. Choose another --out."
            )

    def newest_whole_checkpoint(self) -> tuple[Path, Checkpoint] | None:
        candidates = self.checkpoints()
        damaged = []
        for path in candidates:
            try:
                checkpoint = Checkpoint.load(path)
            except DamagedFile:
                logger.warning(f"{path.name} is damaged, so the checkpoint before it is used.")
                damaged.append(path)
                continue
            if checkpoint.trainer is None:
                raise InputError(
                    f"{path} has no gn-plugins training state. Give it as --weights, with another --out."
                )
            for bad in damaged:  # Out of the way, so that it never counts as the newest again.
                bad.replace(bad.with_suffix(".damaged"))
            return path, checkpoint
        if candidates:
            raise InputError(
                f"Every checkpoint in {self.path} is damaged, so the run cannot be resumed."
            )
        return None

    def save_config(self, cfg: CfgNode) -> None:
        with replacing(self.config) as file:
            file.write(dump_run_config(cfg, self.final).encode())

    def save(self, path: Path, checkpoint: Checkpoint) -> None:
        buffer = (
            io.BytesIO()
        )  # torch.save would turn a full disk's OSError into an obscure one of its own.
        torch.save(checkpoint.to_dict(), buffer)
        try:
            with replacing(path) as file:
                file.write(buffer.getbuffer())
            if path != self.best:
                with replacing(
                    self.path / "last_checkpoint"
                ) as file:  # For detectron2's own tools.
                    file.write(path.name.encode())
        except OSError as error:
            raise InputError(
                f"{path} could not be written: {error.strerror}. Earlier checkpoints are intact; "
                "free some space and add --resume."
            ) from None

    def prune(self, keep: int) -> None:
        for path in [path for path in self.checkpoints() if path != self.final][keep:]:
            path.unlink()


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
