"""BN's and Batch Renorm's statistics during a run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from detectron2.config import CfgNode
from fvcore.nn.precise_bn import get_bn_modules
from torch import Tensor, nn

from ..errors import InputError
from ..layers.batch_norm import BatchRenorm


def require_whole_sub_batches(cfg: CfgNode, micro_batch: int) -> None:
    """Raises ``InputError`` unless MODEL.BN.BATCH divides both the batch and ``micro_batch``."""
    size = cfg.MODEL.BN.BATCH
    batch = cfg.SOLVER.IMS_PER_BATCH
    if size and batch % size:
        raise InputError(
            f"SOLVER.IMS_PER_BATCH {batch} must be a multiple of MODEL.BN.BATCH {size}."
        )
    if size and micro_batch % size:
        raise InputError(
            f"MODEL.BN.BATCH {size} does not divide the {micro_batch} samples that a process "
            "takes at once. Set SOLVER.MICRO_BATCH to a multiple of it, with at least one "
            "micro-batch for each process."
        )


def require_even_sync(cfg: CfgNode, model: nn.Module, micro_batch: int, processes: int) -> None:
    """Raises ``InputError`` unless SyncBN meets equally many micro-batches in every process."""
    is_synchronised = any("SyncBatchNorm" in type(module).__name__ for module in model.modules())
    if is_synchronised and processes > 1 and cfg.SOLVER.IMS_PER_BATCH % (micro_batch * processes):
        raise InputError(
            f"SyncBN needs SOLVER.IMS_PER_BATCH to be a multiple of {micro_batch * processes}."
        )


def has_precise_bn(cfg: CfgNode, model: nn.Module) -> bool:
    return cfg.TEST.PRECISE_BN.ENABLED and bool(get_bn_modules(model))


def renorm_layers(model: nn.Module) -> list[nn.Module]:
    """Returns the layers whose running statistics take part in training."""
    return [layer for layer in get_bn_modules(model) if isinstance(layer, BatchRenorm)]


def share_statistics(layers: Sequence[nn.Module], group: dist.ProcessGroup | None) -> None:
    """Gives every process the running statistics of the main one, which are those it saves."""
    tensors = _statistics(layers)
    if group is not None and tensors:
        shared = torch.cat(tensors)
        dist.broadcast(shared, 0, group)
        parts = shared.split([len(tensor) for tensor in tensors])
        for tensor, values in zip(tensors, parts, strict=True):
            tensor.copy_(values)


@contextmanager
def restoring_statistics(layers: Sequence[nn.Module]) -> Iterator[None]:
    """Puts the running statistics of ``layers`` back when the block ends."""
    before = [tensor.clone() for tensor in _statistics(layers)]
    yield
    for tensor, values in zip(_statistics(layers), before, strict=True):
        tensor.copy_(values)


def _statistics(layers: Sequence[nn.Module]) -> list[Tensor]:
    return [layer.get_buffer(name) for layer in layers for name in ("running_mean", "running_var")]
