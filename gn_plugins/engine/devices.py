"""Which device and precision a run uses, and what to say when memory runs out."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from detectron2.config import CfgNode

from ..config import Proposal, Rule
from ..errors import InputError
from ..ops.backends import cpu_has_bf16, obstacle_to_kernels
from .gpu_check import gpu_problem

logger = logging.getLogger(__name__)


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
    if problem := gpu_problem(gpu):
        message = f"This machine has a GPU that torch cannot use: {problem}"
        if training:
            raise InputError(f"{message} To use the CPU instead, add MODEL.DEVICE cpu.")
        logger.warning(f"{message} Using the CPU.")
    elif torch.cuda.is_available():
        return Proposal(Rule.DERIVED, {"MODEL.DEVICE": gpu})
    subject = "This machine, on which torch finds no GPU,"
    return Proposal(Rule.DERIVED, {"MODEL.DEVICE": "cpu"}, subject, "There is no GPU here, so")


def usable_cores() -> int:
    """Returns how many CPU cores this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@contextmanager
def torch_settings(cfg: CfgNode) -> Iterator[None]:
    """CUDNN_BENCHMARK, and FLOAT32_PRECISION, which detectron2 has since 0.6 and applies on a GPU only."""
    cudnn, precision = torch.backends.cudnn, cfg.get("FLOAT32_PRECISION")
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
    """Names the device, the precision and GN's kernels."""
    dtype = autocast_dtype(cfg, device)
    precision = {None: "fp32", torch.bfloat16: "mixed, bf16", torch.float16: "mixed, fp16"}[dtype]
    if device.type == "cuda":
        name, obstacle = (
            f"{torch.cuda.get_device_name(device)} ({device})",
            obstacle_to_kernels(device.index),
        )
        kernels = "Triton" if obstacle is None else f"torch ({obstacle})"
        with torch_settings(cfg):
            if (
                dtype is None
                and torch.backends.cudnn.allow_tf32
                and torch.cuda.get_device_capability(device)[0] >= 8
            ):
                precision += ", with TF32 convolutions"
    else:
        name, kernels = f"CPU (threads: {torch.get_num_threads()})", "torch"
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
    if device.type == "cuda":
        return (
            torch.bfloat16
            if torch.cuda.is_bf16_supported(including_emulation=False)
            else torch.float16
        )
    return torch.bfloat16


@contextmanager
def naming_memory_setting(remedy: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(
            error
        ):
            raise InputError(f"Out of memory. {remedy}") from None
        raise
