"""Which device and precision a run uses, and what to say when memory runs out."""

import ctypes
import logging
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from detectron2.config import CfgNode
from torchvision.ops import nms

from ..config import Proposal, Rule
from ..errors import InputError
from ..ops.backends import cpu_has_bf16, has_bf16, obstacle_to_kernels

logger = logging.getLogger(__name__)

_INSTALL_CUDA = "Install a CUDA build: in a clone of gn_plugins, run `make env CUDA=yes`."
_PRECISIONS = {None: "fp32", torch.bfloat16: "mixed, bf16", torch.float16: "mixed, fp16"}
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def choose_device(name: str, training: bool) -> Proposal:
    """Proposes a MODEL.DEVICE that works on this machine.

    Args:
        name: The configured device: auto, cpu, cuda or cuda:N.
        training: Whether a GPU that torch cannot use is an error, and not only a warning.
    """
    kind = name.partition(":")[0]
    if kind not in ("auto", "cpu", "cuda"):
        raise InputError(f"MODEL.DEVICE is {name!r}; use auto, cpu or cuda.")
    if kind == "cpu":
        return Proposal(Rule.DERIVED, {"MODEL.DEVICE": name})
    gpu = "cuda" if kind == "auto" else name
    is_available = torch.cuda.is_available()
    problem = _problem_with_gpu(gpu) if is_available else _problem_with_cuda()
    if problem:
        message = f"This machine has a GPU that torch cannot use: {problem}"
        if training:
            raise InputError(f"{message} To use the CPU instead, add MODEL.DEVICE cpu.")
        logger.warning(f"{message} Using the CPU.")
    elif is_available:
        return Proposal(Rule.DERIVED, {"MODEL.DEVICE": gpu})
    subject = "This machine, on which torch finds no GPU,"
    return Proposal(Rule.DERIVED, {"MODEL.DEVICE": "cpu"}, subject, "There is no GPU here, so")


def usable_cores() -> int:
    """Returns how many CPU cores this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def keep_freed_memory() -> None:
    """Stops glibc from returning each step's tensors to the system, and faulting them in again."""
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)  # The highest that it takes.
        libc.mallopt(_M_TRIM_THRESHOLD, 2**29)


@contextmanager
def torch_settings(cfg: CfgNode) -> Iterator[None]:
    """Applies CUDNN_BENCHMARK within the block, and on a GPU also FLOAT32_PRECISION."""
    cudnn = torch.backends.cudnn
    precision = cfg.get("FLOAT32_PRECISION")  # detectron2 has this key since 0.6.
    with ExitStack() as undo:
        undo.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
        cudnn.benchmark = cfg.CUDNN_BENCHMARK
        if precision and cfg.MODEL.DEVICE != "cpu":
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            undo.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            torch.set_float32_matmul_precision(precision)
            cudnn.allow_tf32 = precision != "highest"
        yield


def log_hardware(cfg: CfgNode, device: torch.device) -> None:
    """Logs the device, the precision and which kernels GN uses."""
    dtype = autocast_dtype(cfg, device)
    precision = _PRECISIONS[dtype]
    name = f"CPU (threads: {torch.get_num_threads()})"
    kernels = "torch"
    if device.type == "cuda":
        name = f"{torch.cuda.get_device_name(device)} ({device})"
        obstacle = obstacle_to_kernels(device.index)
        kernels = "Triton" if obstacle is None else f"torch ({obstacle})"
        has_tf32 = torch.cuda.get_device_capability(device)[0] >= 8
        with torch_settings(cfg):
            if dtype is None and has_tf32 and torch.backends.cudnn.allow_tf32:
                precision += ", with TF32 convolutions"
    logger.info(f"Device: {name}. Precision: {precision}. GN kernels: {kernels}.")
    if device.type == "cpu" and dtype == torch.bfloat16 and not cpu_has_bf16():
        logger.warning(
            "This CPU has no bf16 instructions, so mixed precision is slower here than fp32."
        )


def autocast_dtype(cfg: CfgNode, device: torch.device) -> torch.dtype | None:
    """The dtype of mixed-precision training, or None for fp32."""
    amp = cfg.SOLVER.AMP
    if not amp.ENABLED:
        return None
    if amp.DTYPE != "auto":
        return getattr(torch, amp.DTYPE)
    if device.type == "cuda" and not has_bf16(device):
        return torch.float16
    return torch.bfloat16


@contextmanager
def catch_out_of_memory(advice: str) -> Iterator[None]:
    """Turns a lack of GPU or CPU memory in the block into an ``InputError`` with ``advice``."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        is_cpu_allocation = "DefaultCPUAllocator" in str(error)
        if is_cpu_allocation or isinstance(error, torch.OutOfMemoryError | MemoryError):
            raise InputError(f"Out of memory. {advice}") from None
        raise


def _problem_with_cuda() -> str | None:
    """Returns why torch finds no GPU, and the remedy. None if the machine has none."""
    hidden_on_purpose = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden_on_purpose or not _has_nvidia_gpu():
        return None
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA. {_INSTALL_CUDA}"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return (
            f"{_first_line(error)}. Check that nvidia-smi works and shows CUDA "
            f"{torch.version.cuda} or later, and that CUDA_VISIBLE_DEVICES, if it is set, "
            "names a GPU."
        )
    return None


def _problem_with_gpu(device: str) -> str | None:
    """Returns why ``device`` cannot be used, and the remedy. None if it works."""
    try:
        boxes = torch.ones(1, 4, device=device)
    except RuntimeError as error:
        return (
            f"{_first_line(error)}. Check with nvidia-smi that {device} exists and has free "
            "memory, and that its compute capability is among this torch's: "
            f"{', '.join(torch.cuda.get_arch_list())}."
        )
    try:
        nms(boxes, boxes[:, 0], 0.5)
    except RuntimeError:
        return f"torchvision was built without support for it. {_INSTALL_CUDA}"
    return None


def _has_nvidia_gpu() -> bool:
    if any(Path("/dev").glob("nvidia[0-9]*")):
        return True
    if shutil.which("nvidia-smi") is None:
        return False
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False)
    return any(line.startswith("GPU ") for line in listing.stdout.splitlines())


def _first_line(error: Exception) -> str:
    return str(error).strip().splitlines()[0].rstrip(".")
