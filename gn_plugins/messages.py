"""Shows our own log messages, and no library's."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_logger = logging.getLogger("gn_plugins")


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Not at the top: the message about missing packages must work without it.
        from tqdm import tqdm

        stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
        tqdm.write(record.getMessage(), file=stream)  # Keeps a progress bar whole.
        stream.flush()


def set_up_console() -> None:
    """Prints our messages from now on, in a process of our own.

    Warnings and libraries' logs then reach only a run's log file.
    """
    logging.captureWarnings(True)
    logging.raiseExceptions = False  # On a full disk, the log file would bury the real message.
    if not any(isinstance(handler, _ConsoleHandler) for handler in _logger.handlers):
        logging.getLogger().addHandler(logging.NullHandler())
        _logger.addHandler(_ConsoleHandler(logging.INFO))
    _logger.setLevel(logging.DEBUG)


@contextmanager
def showing_messages() -> Iterator[None]:
    """Prints our messages within the block, in someone else's process.

    If that process has set up logging, they go where it says instead.
    """
    level = _logger.level
    handler = _ConsoleHandler(logging.INFO)
    if not _logger.hasHandlers():
        _logger.addHandler(handler)
    _logger.setLevel(level or logging.INFO)
    try:
        yield
    finally:
        _logger.removeHandler(handler)
        _logger.setLevel(level)
