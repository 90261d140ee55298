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
from multiprocessing.sharedctypes import Synchronized
from typing import TypeVar

import torch
from tqdm import tqdm

from ..engine.devices import usable_cores
from ..engine.distributed import Comm
from ..errors import InputError, Stopped
from ..signals import handling_signals

T = TypeVar("T")

# Each process holds torch and its own data, about 1 GB.
_MOST_BY_DEFAULT = 16
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "TQDM_DISABLE": "1"}
_comm = Comm()


def side_by_side(
    work: Callable[[T, Comm], None], tasks: Sequence[T], jobs: int | None, device: str
) -> Iterator[T]:
    """Does tasks in a pool of processes. On an error or a signal, the other runs save and stop.

    Args:
        work: Is called in a worker with a task and the worker's ``Comm``.
        tasks: What to do.
        jobs: The number of workers. With None, one for each GPU or core.
        device: The MODEL.DEVICE of the runs.

    Yields:
        Each task when it is done.
    """
    gpus = torch.cuda.device_count() if device == "cuda" else 0
    jobs = jobs or gpus or min(usable_cores(), _MOST_BY_DEFAULT)
    context = multiprocessing.get_context("spawn")
    lifeline, held = context.Pipe(duplex=False)
    arguments = (context.Value("i"), max(gpus, 1), lifeline)
    pool = ProcessPoolExecutor(jobs, context, _start_worker, arguments)
    try:
        with handling_signals(_interrupt):
            with _inherited_by_workers():
                futures = {pool.submit(_run_task, work, task): task for task in tasks}
            for future in as_completed(futures):
                future.result()
                yield futures[future]
            pool.shutdown()
    except KeyboardInterrupt as stop:
        number = stop.args[0] if stop.args else signal.SIGINT
        raise Stopped(number, "Stopped. Repeat the command to continue.") from None
    except BrokenExecutor:
        raise InputError(
            "A run's process died. Repeat the command to continue, "
            "with fewer --jobs if memory is short."
        ) from None
    finally:
        held.close()
        pool.shutdown()


def _interrupt(number: int, _: object) -> None:
    raise KeyboardInterrupt(number)


@contextmanager
def _inherited_by_workers() -> Iterator[None]:
    """A worker loads its libraries before our code runs, and Ctrl-C must break no import."""
    environment = os.environ.copy()
    interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ.update(_ENVIRONMENT)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, interrupt)
        os.environ.clear()
        os.environ.update(environment)


def _start_worker(started: Synchronized, devices: int, lifeline: Connection) -> None:
    global _comm
    with started.get_lock():
        _comm = Comm(local_rank=started.value % devices)
        started.value += 1
    torch.set_num_threads(1)
    # tqdm's own lock would be left behind by a process that is stopped.
    tqdm.set_lock(threading.RLock())
    # Messages go to each run's own log, and not to the terminal.
    logging.captureWarnings(True)
    logging.getLogger().addHandler(logging.NullHandler())
    logging.getLogger("gn_plugins").setLevel(logging.DEBUG)
    threading.Thread(target=_stop_when_cut, args=[lifeline], daemon=True).start()


def _run_task(work: Callable[[T, Comm], None], task: T) -> None:
    work(task, _comm)


def _stop_when_cut(lifeline: Connection) -> None:
    """Waits until the study closes the pipe or dies. One SIGTERM saves, and the next one ends."""
    lifeline.poll(None)
    while True:
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.1)
