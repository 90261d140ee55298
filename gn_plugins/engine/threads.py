"""Lets torch's CPU threads sleep between operations while other programs want the cores."""

import ctypes
import os
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import torch

# Only LLVM's OpenMP, which conda's torch uses, can change this while it runs.
_OPENMP = ctypes.CDLL(torch._C.__file__)
# Linux counts in hundredths of a second.
_SECONDS_TO_MEASURE = 0.25
_CORES_TO_TOLERATE = 0.3

Item = TypeVar("Item")


def sharing_cores(work: Iterable[Item]) -> Iterator[Item]:
    """Yields the items of a loop, and between them chooses how the threads wait.

    Spinning threads halve a small step's time, but on a busy machine they hold each other up. No
    result depends on the choice.
    """
    if sys.platform != "linux" or not hasattr(_OPENMP, "kmp_set_blocktime"):
        yield from work
        return
    usual = _OPENMP.kmp_get_blocktime()
    then = time.monotonic()
    before = _seconds_for_us()
    try:
        for item in work:
            yield item
            now = time.monotonic()
            if now - then >= _SECONDS_TO_MEASURE:
                after = _seconds_for_us()
                missing = torch.get_num_threads() - (after - before) / (now - then)
                _OPENMP.kmp_set_blocktime(0 if missing > _CORES_TO_TOLERATE else usual)
                then = now
                before = after
    finally:
        _OPENMP.kmp_set_blocktime(usual)


def _seconds_for_us() -> float:
    """Returns the time that this process's cores have spent on it, or have been idle."""
    ours = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    rows = map(str.split, Path("/proc/stat").read_text().splitlines())
    idle = sum(int(row[4]) + int(row[5]) for row in rows if row[0] in ours)
    return idle / 100 + time.process_time()
