"""Shows our own log messages, and no library's."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_ours = logging.getLogger("gn_plugins")


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import (
            tqdm,
        )  # Not at the top: the message for a missing stack must work without it.

        stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
        tqdm.write(record.getMessage(), file=stream)  # Keeps a progress bar whole.
        stream.flush()


def set_up_console() -> None:
    """For a process of our own. Warnings and libraries' logs then reach only a run's log file."""
    logging.captureWarnings(True)
    logging.raiseExceptions = False  # On a full disk, the log file would bury the real message.
    if not any(isinstance(handler, _Terminal) for handler in _ours.handlers):
        logging.getLogger().addHandler(logging.NullHandler())
        _ours.addHandler(_Terminal(logging.INFO))
    _ours.setLevel(logging.DEBUG)


@contextmanager
def showing_messages() -> Iterator[None]:
    """For someone else's process. If it has set up logging, our messages go where it says."""
    level, terminal = _ours.level, _Terminal(logging.INFO)
    if not _ours.hasHandlers():
        _ours.addHandler(terminal)
    _ours.setLevel(level or logging.INFO)
    try:
        yield
    finally:
        _ours.removeHandler(terminal)
        _ours.setLevel(level)
