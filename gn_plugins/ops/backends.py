"""Which fused implementation takes a tensor, if any does."""

import os
import warnings
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from . import channels_last

SWITCH = "GN_PLUGINS_KERNELS"
_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# Offsets within a tile are 32-bit.
_MOST_POSITIONS, _MOST_CHANNELS = 2**27, 2**20
_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def layout_of(x: Tensor) -> torch.memory_format:
    last = _LAST.get(x.dim())
    if last is not None and not x.is_contiguous() and x.is_contiguous(memory_format=last):
        return last
    return torch.contiguous_format


def is_fused(x: Tensor) -> bool:
    if x.dim() < 3 or not x.numel():
        return False
    if x.is_cuda:
        fits = x.numel() // (x.shape[0] * x.shape[1]) < _MOST_POSITIONS and x.shape[1] < _MOST_CHANNELS
        return fits and x.dtype in _KERNEL_DTYPES and has_kernels(x.get_device())
    return x.is_cpu and x.is_floating_point() and layout_of(x) != torch.contiguous_format


def backend_of(x: Tensor) -> ModuleType:
    return _launch() if x.is_cuda else channels_last


@torch.compiler.assume_constant_result
def has_kernels(device: int) -> bool:
    return _try_kernels(device)


@cache
def _launch() -> ModuleType:
    return import_module(".launch", __package__)  # Only here, because Triton is optional.


@cache
def _try_kernels(device: int) -> bool:
    # Opt-in until tools/benchmark_kernels.py has passed on a GPU.
    if os.environ.get(SWITCH) != "1" or torch.version.hip or find_spec("triton") is None:
        return False
    if torch.cuda.get_device_capability(device) < (8, 0):
        return False
    try:
        if TorchVersion(import_module("triton").__version__) < "3.6":
            return False
        ones = torch.ones(1, 8, 8, device=device, dtype=torch.float32)
        _launch().forward(ones, ones[0, 0], ones[0, 0], None, 1, 1e-5, False)
    except Exception as error:  # Triton needs a C compiler and a cache folder, and has no one error type.
        warnings.warn(f"Triton does not work here, so GN uses torch's slower kernels: {error}", stacklevel=1)
        return False
    return True
