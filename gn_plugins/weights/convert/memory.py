"""Handing freed memory back to the operating system."""

import ctypes
import sys


def release_freed_memory() -> None:
    """glibc keeps what each thread frees for that thread, which would multiply the peak."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
