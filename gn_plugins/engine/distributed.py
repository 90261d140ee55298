"""Starts the processes of a run, and lets them exchange Python objects."""

import logging
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.queues import SimpleQueue
from tempfile import TemporaryDirectory
from typing import TypeVar

import cloudpickle
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from detectron2.utils import comm as stock_comm

from ..errors import InputError
from ..messages import set_up_console
from ..signals import handling_signals

T = TypeVar("T")

# The others wait this long for the first process, which may be checking a large dataset.
_TIMEOUT = timedelta(hours=12)


@dataclass(frozen=True)
class Comm:
    """This process's place among those of the run. Objects travel over Gloo."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    group: dist.ProcessGroup | None = None

    @classmethod
    def current(cls) -> "Comm":
        """Returns this process's place in a group that someone else has started, if in any."""
        size = stock_comm.get_world_size()
        if size == 1:
            return cls()
        # detectron2's launch has made this process's GPU the current one.
        gpu = torch.cuda.current_device() if torch.cuda.is_available() else 0
        local_rank = int(os.environ.get("LOCAL_RANK", gpu))
        local_size = min(size, torch.cuda.device_count() or size)
        return cls(
            stock_comm.get_rank(), size, local_rank, local_size, stock_comm._get_global_gloo_group()
        )

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def all_gather(self, value: T) -> list[T]:
        """Returns each process's ``value``, in the order of their ranks."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def run_on_main(self, work: Callable[[], T]) -> T:
        """Calls ``work`` in the main process alone. All get its result, or its ``InputError``."""
        if self.world_size == 1:
            return work()
        outcome: T | InputError
        message = [b""]
        if self.is_main_process:
            try:
                outcome = work()
            except InputError as error:
                outcome = error
            # Plain pickle cannot send a class that a Python config or a notebook has defined.
            message = [cloudpickle.dumps(outcome)]
        dist.broadcast_object_list(message, 0, self.group, device=torch.device("cpu"))
        if not self.is_main_process:
            outcome = cloudpickle.loads(message[0])
        if isinstance(outcome, InputError):
            raise outcome
        return outcome

    def device(self, name: str) -> torch.device:
        """Returns this process's device for a MODEL.DEVICE, and makes a GPU the current one."""
        device = torch.device(name)
        if name.startswith("cuda:") and self.local_size > 1:
            raise InputError(
                f"MODEL.DEVICE {name} would put every process on one GPU. Leave it out, and "
                "choose the GPUs with CUDA_VISIBLE_DEVICES."
            )
        if name == "cuda":
            count = torch.cuda.device_count()
            if self.local_rank >= count:
                raise InputError(f"There are more processes than this machine's {count} GPUs.")
            device = torch.device("cuda", self.local_rank)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        return device


def launch(work: Callable[[Comm], T], processes: int) -> T | None:
    """Runs a function in every process of a run.

    Args:
        work: Is called with the process's ``Comm``.
        processes: How many to start on this machine, unless torchrun has started them.

    Returns:
        The main process's result on its machine, and None elsewhere.
    """
    if processes < 1:
        raise InputError("--num-gpus must be at least 1.")
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    if world_size > 1 and "RANK" in os.environ:
        if processes > 1:
            raise InputError("torchrun starts the processes: leave out --num-gpus.")
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        local_size = int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1))
        comm = Comm(int(os.environ["RANK"]), world_size, local_rank, local_size)
        return _run_in_group(work, comm, "env://")
    if processes == 1:
        return work(Comm())
    with TemporaryDirectory() as folder:
        return _spawn(work, processes, f"file://{folder}/meeting")


def _run_in_group(work: Callable[[Comm], T], comm: Comm, url: str) -> T | None:
    # naiveSyncBN reduces its statistics in this group. NCCL starts only when it is first used.
    has_nccl = dist.is_nccl_available() and torch.cuda.is_available()
    backend = "cpu:gloo,cuda:nccl" if has_nccl else "gloo"
    dist.init_process_group(
        backend, init_method=url, timeout=_TIMEOUT, world_size=comm.world_size, rank=comm.rank
    )
    if not comm.is_main_process:
        logging.getLogger("gn_plugins").setLevel(logging.ERROR)
    try:
        result = work(comm)
    except BaseException:
        # A Gloo thread that outlives the interpreter aborts the process. A second group is NCCL's,
        # and closing that would wait for processes that have not failed.
        if dist.get_pg_count() == 1:
            dist.destroy_process_group()
        raise
    comm.all_gather(None)  # A barrier over Gloo.
    dist.destroy_process_group()
    return result if comm.is_main_process else None


def _spawn(work: Callable[[Comm], T], count: int, url: str) -> T | None:
    outcomes = mp.get_context("spawn").SimpleQueue()
    context = mp.spawn(_child, (cloudpickle.dumps(work), count, url, outcomes), count, join=False)

    def forward(number: int, _: object) -> None:
        for process in context.processes:
            with suppress(ProcessLookupError):
                os.kill(process.pid, number)

    received = []
    failure = None
    with handling_signals(forward):
        finished = False
        while not finished:
            try:
                finished = context.join(timeout=0.2, grace_period=2)
            except (mp.ProcessExitedException, mp.ProcessRaisedException) as error:
                finished = True
                failure = error
            while not outcomes.empty():
                received.append(outcomes.get())

    # A process that loses its peer fails too, so a named cause goes before any other.
    for outcome in received:
        if isinstance(outcome, BaseException):
            raise outcome
    if isinstance(failure, mp.ProcessExitedException):
        raise InputError(f"A process of the run died, so the others were ended: {failure}.")
    if failure is not None:
        raise failure
    return next(iter(received), None)


def _child(rank: int, pickled_work: bytes, count: int, url: str, outcomes: SimpleQueue) -> None:
    set_up_console()  # Before the work is unpacked, since its imports may warn.
    work = cloudpickle.loads(pickled_work)
    torch.set_num_threads(max(torch.get_num_threads() // count, 1))
    try:
        result = _run_in_group(work, Comm(rank, count, rank, count), url)
    except (InputError, OSError, KeyboardInterrupt) as error:
        outcomes.put(error)
        sys.exit(1)
    if rank == 0:
        outcomes.put(result)
