"""Starts the processes of a run, and lets them exchange Python objects."""

import logging
import os
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import cloudpickle
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from ..errors import InputError
from ..messages import set_up_console
from ..signals import handling_signals

T = TypeVar("T")

# The others wait this long for the first process, which may be checking a large dataset.
_PATIENCE = timedelta(hours=12)


@dataclass(frozen=True)
class Cluster:
    """detectron2's launch flags. Under torchrun its environment applies instead."""

    processes: int = 1
    machines: int = 1
    machine_rank: int = 0
    url: str = "auto"


@dataclass(frozen=True)
class Comm:
    """This process's place among those of the run. Objects travel over Gloo, gradients over NCCL on GPUs."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def all_gather(self, value: T) -> list[T]:
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def run_on_main(self, work: Callable[[], T]) -> T:
        """Do ``work`` in the first process alone. All get its result, or its InputError."""
        if self.world_size == 1:
            return work()
        outcome: Any = None
        if self.is_main_process:
            try:
                outcome = work()
            except InputError as error:
                outcome = error
        # Plain pickle cannot send a class that a Python config or a notebook has defined.
        message = [cloudpickle.dumps(outcome) if self.is_main_process else b""]
        dist.broadcast_object_list(message, src=0, device=torch.device("cpu"))
        outcome = outcome if self.is_main_process else cloudpickle.loads(message[0])
        if isinstance(outcome, InputError):
            raise outcome
        return outcome

    def device(self, name: str) -> torch.device:
        if name != "cuda":
            device = torch.device(name)
            if device.type == "cuda":
                torch.cuda.set_device(device)
            return device
        if self.local_rank >= torch.cuda.device_count():
            raise InputError(
                f"There are more processes than this machine's {torch.cuda.device_count()} GPUs."
            )
        torch.cuda.set_device(self.local_rank)
        return torch.device("cuda", self.local_rank)


def launch(work: Callable[[Comm], T], cluster: Cluster) -> T | None:
    """Run ``work`` in every process and return its result, on the first process's machine."""
    if min(cluster.processes, cluster.machines) < 1:
        raise InputError("--num-gpus and --num-machines must be at least 1.")
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ:
        if cluster.processes > 1:
            raise InputError("torchrun starts the processes: leave out --num-gpus.")
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        return _join(work, Comm(rank, size, int(os.environ.get("LOCAL_RANK", 0))), "env://")
    if cluster.processes * cluster.machines == 1:
        return work(Comm())
    return _spawn(work, cluster)


def _join(work: Callable[[Comm], T], comm: Comm, url: str) -> T | None:
    dist.init_process_group(
        "gloo", init_method=url, timeout=_PATIENCE, world_size=comm.world_size, rank=comm.rank
    )
    if not comm.is_main_process:
        logging.getLogger("gn_plugins").setLevel(logging.ERROR)
    result = work(comm)
    dist.barrier()
    dist.destroy_process_group()
    return result if comm.is_main_process else None


def _spawn(work: Callable[[Comm], T], cluster: Cluster) -> T | None:
    if cluster.url == "auto" and cluster.machines > 1:
        raise InputError("Several machines need --dist-url tcp://HOST:PORT of the first one.")
    url = _free_local_url() if cluster.url == "auto" else cluster.url
    outcomes = mp.get_context("spawn").SimpleQueue()
    arguments = (cloudpickle.dumps(work), cluster, url, outcomes)
    context = mp.start_processes(
        _child, arguments, cluster.processes, join=False, start_method="spawn"
    )

    def forward(number: int, _: object) -> None:
        for process in context.processes:
            with suppress(ProcessLookupError):
                os.kill(process.pid, number)

    received, failure = [], None
    with handling_signals(forward):
        finished = False
        while not finished:
            try:
                finished = context.join(timeout=0.2, grace_period=2)
            except (mp.ProcessExitedException, mp.ProcessRaisedException) as error:
                finished, failure = True, error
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
    return received[0] if received else None


def _child(local_rank: int, pickled_work: bytes, cluster: Cluster, url: str, outcomes: Any) -> None:
    set_up_console()  # Before the work is unpacked, since its imports may warn.
    work = cloudpickle.loads(pickled_work)
    torch.set_num_threads(max(torch.get_num_threads() // cluster.processes, 1))
    rank = cluster.machine_rank * cluster.processes + local_rank
    try:
        result = _join(work, Comm(rank, cluster.processes * cluster.machines, local_rank), url)
    except (InputError, OSError, KeyboardInterrupt) as error:
        outcomes.put(error)
        sys.exit(1)
    if rank == 0:
        outcomes.put(result)


def _free_local_url() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"
