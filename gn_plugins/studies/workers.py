"""Does independent runs side by side, each in a process with one thread."""

import logging
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import torch
from tqdm import tqdm

from ..engine.devices import usable_cores
from ..engine.distributed import Comm
from ..errors import InputError, Stopped
from ..signals import handling_signals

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
_comm = Comm()


def side_by_side(
    work: Callable[[T, Comm], None], tasks: Sequence[T], jobs: int | None, device: str
) -> Iterator[T]:
    """Yields each task when it is done. On an error or a signal, the other runs save and stop."""
    gpus = torch.cuda.device_count() if device == "cuda" else 0
    jobs = jobs or gpus or min(usable_cores(), _MOST_BY_DEFAULT)
    context = multiprocessing.get_context("spawn")
    lifeline, held = context.Pipe(duplex=False)
    pool = ProcessPoolExecutor(jobs, context, _enter, (context.Value("i"), max(gpus, 1), lifeline))
    try:
        with handling_signals(_interrupt):
            with _inherited_by_workers():
                futures = {pool.submit(_do, work, task): task for task in tasks}
            for future in as_completed(futures):
                future.result()
                yield futures[future]
            pool.shutdown()
    except KeyboardInterrupt as stop:
        raise Stopped(
            stop.args[0] if stop.args else signal.SIGINT, "Stopped. Repeat the command to continue."
        ) from None
    except BrokenExecutor:
        raise InputError(
            "A run's process died. Repeat the command to continue, with fewer --jobs if memory is short."
        ) from None
    finally:
        held.close()
        pool.shutdown()


def _interrupt(number: int, _: object) -> None:
    raise KeyboardInterrupt(number)


@contextmanager
def _inherited_by_workers() -> Iterator[None]:
    """A process loads its libraries before any code of ours runs, and Ctrl-C must break no import."""
    environment, interrupt = os.environ.copy(), signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ.update(_ENVIRONMENT)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, interrupt)
        os.environ.clear()
        os.environ.update(environment)


def _enter(started: Any, devices: int, lifeline: Connection) -> None:
    global _comm
    with started.get_lock():
        _comm, started.value = Comm(local_rank=started.value % devices), started.value + 1
    torch.set_num_threads(1)
    tqdm.set_lock(
        threading.RLock()
    )  # Its own lock would be left behind by a process that is stopped.
    # Messages go to each run's own log, and not to the terminal.
    logging.captureWarnings(True)
    logging.getLogger().addHandler(logging.NullHandler())
    logging.getLogger("gn_plugins").setLevel(logging.DEBUG)
    threading.Thread(target=_stop_when_cut, args=[lifeline], daemon=True).start()


def _do(work: Callable[[T, Comm], None], task: T) -> None:
    work(task, _comm)


def _stop_when_cut(lifeline: Connection) -> None:
    """The study closes it, or dies. A trainer saves on SIGTERM, and the next one ends the process."""
    lifeline.poll(None)
    while True:
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.1)
