"""Takes over Ctrl-C and SIGTERM for a while."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def handling_signals(handler: Callable[[int, object], None]) -> Iterator[None]:
    """Handles SIGINT and SIGTERM within the block. Does nothing outside the main thread.

    Args:
        handler: is called with the signal's number and the current frame.
    """
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                previous = signal.signal(number, handler)
                stack.callback(signal.signal, number, previous)
        yield
