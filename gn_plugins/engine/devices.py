"""Which device and precision a run uses, and what to say when memory runs out."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from detectron2.config import CfgNode

from ..config.load import COMMAND_LINE
from ..errors import InputError

logger = logging.getLogger(__name__)


def choose_device(cfg: CfgNode, explicit: Mapping[str, str]) -> None:
    """Settle MODEL.DEVICE. Without a GPU, a file's "cuda" gives way and the command line's does not."""
    name = cfg.MODEL.DEVICE
    kind = name.partition(":")[0]
    if kind not in ("auto", "cpu", "cuda"):
        raise InputError(f"MODEL.DEVICE is {name!r}; use auto, cpu or cuda.")
    if kind == "cuda" and not torch.cuda.is_available():
        if explicit.get("MODEL.DEVICE") == COMMAND_LINE:
            raise InputError("MODEL.DEVICE is cuda, but torch finds no GPU here.")
        logger.info("There is no GPU here: using the CPU.")
        cfg.MODEL.DEVICE = "cpu"
    elif kind == "auto":
        cfg.MODEL.DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def autocast_dtype(cfg: CfgNode, device: torch.device) -> torch.dtype | None:
    """The dtype of mixed-precision training, or None for fp32."""
    amp = cfg.SOLVER.AMP
    if not amp.ENABLED:
        return None
    if amp.DTYPE != "auto":
        return getattr(torch, amp.DTYPE)
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        logger.warning("This CPU has no bf16 instructions, so mixed precision is slower here than fp32.")
    return torch.bfloat16


@contextmanager
def naming_memory_setting(remedy: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error):
            raise InputError(f"Out of memory. {remedy}") from None
        raise
