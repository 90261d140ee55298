"""The folder of one run: its lock, its log and its checkpoints."""

import errno
import fcntl
import io
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from ..analysis.monitor_file import FILE_NAME as MONITOR_FILE
from ..errors import InputError
from ..files import replacing, require_folder
from ..weights.read import read_checkpoint

logger = logging.getLogger(__name__)


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.json"
        self.results = self.path / "results.json"
        self.monitor = self.path / MONITOR_FILE
        self.log = self.path / "log.txt"
        self.final = self.path / "model_final.pth"
        self.best = self.path / "model_best.pth"

    def checkpoint(self, step: int) -> Path:
        """Named like detectron2's, by the last step taken, counted from 0."""
        return self.path / f"model_{step:07}.pth"

    def checkpoints(self) -> list[Path]:
        """Those to resume from, newest first."""
        numbered = [path for path in self.path.glob("model_*.pth") if re.fullmatch(r"model_\d+", path.stem)]
        numbered.sort(key=lambda path: int(path.stem.removeprefix("model_")), reverse=True)
        return [self.final, *numbered] if self.final.exists() else numbered

    @contextmanager
    def claimed(self, resume: bool) -> Iterator[None]:
        """Hold the folder for one training run, with its log open. The lock ends with the process."""
        created = not self.path.exists()
        require_folder(self.path)
        lock_file = self.path / ".lock"
        with lock_file.open("a") as lock:
            try:
                # Unlike flock, this kind is not inherited by loader workers, which may outlive a kill.
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    raise InputError(f"Another run is training in {self.path}.") from None
                logger.info(f"{self.path} cannot be locked here, so nothing stops a second run in it.")
            written = (self.config, self.metrics, self.results, self.monitor, self.best)
            used = any(path.exists() for path in written)
            if not resume and (used or self.checkpoints()):
                raise InputError(f"{self.path} already holds a run. Add --resume, or choose another --out.")
            for leftover in self.path.glob(".*.partial"):
                leftover.unlink()
            try:
                with _logging_to(self.log):
                    yield
            finally:
                if created and not self.config.exists():
                    with suppress(OSError):
                        self.log.unlink(missing_ok=True)
                        lock_file.unlink()
                        self.path.rmdir()

    def newest_whole_checkpoint(self) -> tuple[Path, dict[str, Any]] | None:
        candidates = self.checkpoints()
        damaged = []
        for path in candidates:
            try:
                content = read_checkpoint(path)
            except InputError as error:
                logger.warning(f"{path.name} is damaged, so the checkpoint before it is used. {error}")
                damaged.append(path)
                continue
            if "gn_plugins" not in content or "trainer" not in content:
                raise InputError(
                    f"{path} has no gn-plugins training state. Start a new run from it with --weights."
                )
            for bad in damaged:  # Out of the way, so that it never counts as the newest again.
                bad.replace(bad.with_suffix(".damaged"))
            return path, content
        if candidates:
            raise InputError(f"Every checkpoint in {self.path} is damaged, so the run cannot be resumed.")
        return None

    def save(self, path: Path, content: dict[str, Any]) -> None:
        buffer = io.BytesIO()  # torch.save would turn a full disk's OSError into an obscure one of its own.
        torch.save(content, buffer)
        try:
            with replacing(path) as file:
                file.write(buffer.getbuffer())
            if path != self.best:
                with replacing(self.path / "last_checkpoint") as file:  # For detectron2's own tools.
                    file.write(path.name.encode())
        except OSError as error:
            raise InputError(
                f"{path} could not be written: {error.strerror}. Earlier checkpoints are whole; "
                "make room and add --resume."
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
