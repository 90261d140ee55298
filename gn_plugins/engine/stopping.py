"""Turns Ctrl-C and SIGTERM into a request to save and stop."""

import signal
import threading
import time
from types import TracebackType
from typing import Any

# A terminal and a launcher may both deliver one Ctrl-C; only a later one is the user's second.
_ECHO_SECONDS = 1.0


class Stopped(KeyboardInterrupt):
    """The run was asked to stop, and has saved. Carries the signal's number and a message."""


class StopRequest:
    """While entered, the first signal is only noted. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.signal = 0
        self._since = 0.0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():
            self._previous = {n: signal.signal(n, self._note) for n in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: object) -> None:
        if not self.signal:
            self.signal, self._since = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._since > _ECHO_SECONDS:
            raise KeyboardInterrupt
