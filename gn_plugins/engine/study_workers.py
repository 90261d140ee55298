"""Does independent runs side by side, each in a process with one thread."""

import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import torch

from ..errors import InputError
from .distributed import World
from .stopping import Stopped

T = TypeVar("T")

# Each process holds torch and its own data, about 1 GB.
_MOST_BY_DEFAULT = 16
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "TQDM_DISABLE": "1",
    # glibc would hand each step's activations back to the system, and fault them in again in the next.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
}


def side_by_side(
    work: Callable[[T, World], None], tasks: Sequence[T], jobs: int | None, device: str
) -> Iterator[T]:
    """Yields each task when it is done. On an error or a signal, the other runs save and stop."""
    gpus = torch.cuda.device_count() if device == "cuda" else 0
    jobs = jobs or gpus or min(_cores(), _MOST_BY_DEFAULT)
    waiting, workers = list(tasks), {}
    busy: dict[Any, T] = {}
    previous = signal.signal(signal.SIGTERM, _interrupt)
    try:
        for number in range(min(jobs, len(tasks))):
            pipe, process = _start(work, World(local_rank=number % max(gpus, 1)))
            workers[pipe] = process
        while waiting or busy:
            for pipe in [pipe for pipe in workers if pipe not in busy][: len(waiting)]:
                busy[pipe] = waiting.pop(0)
                pipe.send(busy[pipe])
            for ready in wait(list(busy)):
                task = busy.pop(ready)
                _require_success(ready)
                yield task
    except KeyboardInterrupt as stop:
        number = stop.args[0] if stop.args else signal.SIGINT
        raise Stopped(number, "Stopped. Repeat the command to go on.") from None
    finally:
        for pipe in busy:
            workers[pipe].terminate()  # A trainer takes this as the request to save and stop.
        for pipe, process in workers.items():
            pipe.close()  # An idle process ends on this, and so cleans up after itself.
            process.join()
        signal.signal(signal.SIGTERM, previous)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _interrupt(number: int, _: object) -> None:
    raise KeyboardInterrupt(number)


def _start(work: Callable[[T, World], None], world: World) -> tuple[Connection, Any]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(work, world, theirs))
    # Libraries read these as they load, and a process loads them before any code of ours runs.
    before = os.environ.copy()
    os.environ.update(_ENVIRONMENT)
    interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)  # Inherited, so that Ctrl-C breaks no import.
    try:
        process.start()
    finally:
        signal.signal(signal.SIGINT, interrupt)
        os.environ.clear()
        os.environ.update(before)
    theirs.close()
    return ours, process


def _require_success(pipe: Any) -> None:
    try:
        failure = pipe.recv()
    except (EOFError, ConnectionError):
        raise InputError(
            "A run's process died. Repeat the command to go on, with fewer --jobs if memory is short."
        ) from None
    if failure is not None:
        raise failure


def _serve(work: Callable[[T, World], None], world: World, pipe: Connection) -> None:
    torch.set_num_threads(1)
    # Messages go to each run's own log, and not to the terminal.
    logging.captureWarnings(True)
    logging.getLogger().addHandler(logging.NullHandler())
    logging.getLogger("gn_plugins").setLevel(logging.DEBUG)
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError):
        while True:
            task, failure = pipe.recv(), None
            try:
                work(task, world)
            except (InputError, OSError, KeyboardInterrupt) as error:
                failure = error
            pipe.send(failure)


def _stop_with_parent() -> None:
    """An orphan would hold its run's lock against the command that resumes it."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
