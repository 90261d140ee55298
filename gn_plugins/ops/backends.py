"""Which fused implementation takes a tensor, if any does."""

import math
import os
from functools import cache
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from . import channels_last, masked

# Modules with forward, normalize and backward, as masked.py describes them. "kernels" joins them
# where Triton works.
BACKENDS: dict[str, ModuleType] = {"channels_last": channels_last, "masked": masked}
SWITCH = "GN_PLUGINS_KERNELS"
_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# Offsets within a tile are 32-bit.
_MAX_POSITIONS = 2**27
_MAX_CHANNELS = 2**20
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def layout_of(x: Tensor) -> torch.memory_format:
    """Returns channels_last if ``x`` is dense in that layout alone, or else contiguous_format."""
    last = CHANNELS_LAST.get(x.dim())
    if last is not None and not x.is_contiguous() and x.is_contiguous(memory_format=last):
        return last
    return torch.contiguous_format


def backend_for(
    x: Tensor, gamma: Tensor | None, beta: Tensor | None, groups: int, extents: Tensor | None
) -> str | None:
    """Returns a name in BACKENDS, or None where torch's own GN is best."""
    if x.dim() < 3 or x.numel() == 0 or not x.is_floating_point():
        return None
    # The backends check nothing, so anything unusual goes to torch, to be taken or refused.
    if groups < 1 or x.shape[1] % groups or (gamma is None) != (beta is None):
        return None
    if gamma is not None and beta is not None:
        for values in (gamma, beta):
            if (
                values.shape != x.shape[1:2]
                or values.device != x.device
                or not values.is_contiguous()
            ):
                return None
        if gamma.dtype != beta.dtype or gamma.dtype not in (x.dtype, torch.float32):
            return None
    if x.is_cuda and x.dtype in _KERNEL_DTYPES and (extents is None or x.dim() <= 5):
        fits = math.prod(x.shape[2:]) < _MAX_POSITIONS and x.shape[1] < _MAX_CHANNELS
        if fits and has_kernels(x.get_device()):
            return "kernels"
    if extents is not None:
        return "masked"
    if x.is_cpu and layout_of(x) != torch.contiguous_format:
        return "channels_last"
    return None


@torch.compiler.assume_constant_result
def has_kernels(device: int) -> bool:
    """Whether the Triton kernels run on the GPU of this index, and have not failed there."""
    return obstacle_to_kernels(device) is None and not BACKENDS["kernels"].given_up


@cache
def obstacle_to_kernels(device: int) -> str | None:
    """Returns why the GPU of this index cannot use the Triton kernels, or None if it can."""
    if os.environ.get(SWITCH) == "0":
        return f"{SWITCH} is 0"
    if torch.version.hip or torch.cuda.get_device_capability(device) < (7, 5):
        return "the fused kernels need an NVIDIA GPU of compute capability 7.5 or later"
    try:
        if TorchVersion(import_module("triton").__version__) < "3.6":
            return "the fused kernels need Triton 3.6 or later"
        BACKENDS["kernels"] = import_module(".guard", __package__)
    except Exception as error:  # A broken Triton has no one error type.
        return f"Triton does not import: {error}"
    return None


def cpu_has_bf16() -> bool:
    """Whether this CPU computes in bf16 natively."""
    # torch has no public way to ask. oneDNN also says yes where it emulates bf16 with AVX-512.
    is_emulated = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    return torch.ops.mkldnn._is_mkldnn_bf16_supported() and not is_emulated


def has_bf16(device: torch.device) -> bool:
    """Whether this CPU or GPU computes in bf16 natively."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return cpu_has_bf16()
