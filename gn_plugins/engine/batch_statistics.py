"""BN's and Batch Renorm's statistics during a run."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from detectron2.config import CfgNode
from detectron2.utils.events import EventStorage
from fvcore.nn.precise_bn import get_bn_modules, update_bn_stats
from torch import Tensor, nn

from ..data.records import Sample
from ..errors import InputError
from ..layers.batch_norm import BatchRenorm, measuring_population


def require_whole_sub_batches(cfg: CfgNode, micro_batch: int) -> None:
    size, batch = cfg.MODEL.BN.BATCH, cfg.SOLVER.IMS_PER_BATCH
    if size and batch % size:
        raise InputError(
            f"SOLVER.IMS_PER_BATCH {batch} must be a multiple of MODEL.BN.BATCH {size}."
        )
    if size and micro_batch % size:
        raise InputError(
            f"MODEL.BN.BATCH {size} does not divide the {micro_batch} samples that a process takes at once. "
            "Set SOLVER.MICRO_BATCH to a multiple of it, with at least one micro-batch for each process."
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
    """The layers whose running statistics take part in training."""
    return [layer for layer in get_bn_modules(model) if isinstance(layer, BatchRenorm)]


def share_statistics(layers: list[nn.Module], group: dist.ProcessGroup | None) -> None:
    """Give every process the running statistics of the first, which are the ones that are saved."""
    tensors = _statistics(layers)
    if group is not None and tensors:
        shared = torch.cat(tensors)
        dist.broadcast(shared, 0, group)
        for tensor, values in zip(
            tensors, shared.split([len(tensor) for tensor in tensors]), strict=True
        ):
            tensor.copy_(values)


def recompute_statistics(model: nn.Module, batches: Iterable[list[Sample]], count: int) -> None:
    """Precise BN: the statistics of ``count`` batches at the present weights."""
    with (
        EventStorage(),
        measuring_population(model),
    ):  # A detector's forward pass writes to the storage.
        update_bn_stats(model, batches, count)


@contextmanager
def restoring_statistics(layers: list[nn.Module]) -> Iterator[None]:
    before = [tensor.clone() for tensor in _statistics(layers)]
    yield
    for tensor, values in zip(_statistics(layers), before, strict=True):
        tensor.copy_(values)


def _statistics(layers: list[nn.Module]) -> list[Tensor]:
    return [layer.get_buffer(name) for layer in layers for name in ("running_mean", "running_var")]
