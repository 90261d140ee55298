"""One optimizer step over a global batch, on any number of devices."""

import math
import time
from collections import Counter
from collections.abc import Generator, Iterable
from contextlib import nullcontext

import torch
import torch.distributed as dist
from detectron2.engine import SimpleTrainer
from detectron2.utils.events import get_event_storage
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from ..data.records import Json, Sample
from ..errors import Diverged, InputError, capped
from ..seeding import seeded
from .checkpoint import StateDict
from .devices import autocast_dtype, catch_out_of_memory
from .job import Job

# Sets the entries of a model's ``training_scores`` apart from its losses.
_SCORE_PREFIX = "training/"


class TrainStep(SimpleTrainer):
    """Accumulates this process's micro-batches, and synchronises gradients once, on the last.

    Args:
        job: Its model is already on this process's device.
        data_loader: Yields this process's part of each global batch, as a list of samples.
        optimizer: The model's.

    Attributes:
        samples: Those of the latest step.
    """

    def __init__(self, job: Job, data_loader: Iterable, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(job.model, data_loader, optimizer)
        self.job = job
        self.iter = 0
        self.device = job.device
        self.dtype = autocast_dtype(job.cfg, self.device)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)
        self.ddp = None
        if job.comm.world_size > 1:
            self.ddp = _create_ddp_model(job.model, self.device)
        self.gradient_group = self.ddp.process_group if self.ddp else None
        self.samples: list[Sample] = []
        _start_momentum(optimizer)

    def run_step(self) -> None:
        """Loads a batch and trains on it. A loss that is not finite raises ``Diverged``."""
        start = time.perf_counter()
        self.samples = next(self._data_loader_iter)
        data_time = time.perf_counter() - start
        get_event_storage().put_scalars(**self.train_on(self.samples), data_time=data_time)
        get_event_storage().put_scalar("time", time.perf_counter() - start)

    def train_on(self, samples: list[Sample]) -> dict[str, float]:
        """Takes one optimizer step, and returns the global batch's losses and training scores."""
        self.optimizer.zero_grad()
        size = self.job.micro_batch
        totals: Counter[str] = Counter()
        failure = None
        for start in range(0, len(samples), size):
            micro_batch = samples[start : start + size]
            is_last = start + size >= len(samples)
            with nullcontext() if is_last or not self.ddp else self.ddp.no_sync():
                shares = self._forward_backward(micro_batch)
            totals.update(shares)
            if bad := [name for name, share in shares.items() if not math.isfinite(share)]:
                failure = failure or self._non_finite_loss(bad, micro_batch)

        means: Counter[str] = Counter()
        for their_totals, their_failure in self.job.comm.all_gather((totals, failure)):
            if their_failure:
                raise their_failure
            means.update(their_totals)
        self.scaler.unscale_(self.optimizer)  # Clipping, inside the step, must see true gradients.
        self.scaler.step(self.optimizer)
        self.scaler.update()
        losses = (mean for name, mean in means.items() if not name.startswith(_SCORE_PREFIX))
        return {**means, "total_loss": sum(losses)}

    def _forward_backward(self, samples: list[Sample]) -> dict[str, float]:
        """Returns the micro-batch's share of each loss and training score of the global batch."""
        autocast = torch.autocast(self.device.type, self.dtype, enabled=self.dtype is not None)
        with catch_out_of_memory(_memory_advice(len(samples))):
            try:
                # Our models have generators of their own. The seed is for parts that use torch's.
                with seeded(samples[0].get("seed"), self.device), autocast:
                    values = dict((self.ddp or self.model)(samples))
            except FloatingPointError:  # detectron2's RPN raises this before it has a loss.
                raise self._non_finite_loss(["proposals"], samples) from None
            num_losses = len(values)
            for name, score in getattr(self.model, "training_scores", {}).items():
                values[_SCORE_PREFIX + name] = score
            share = len(samples) / self.job.cfg.SOLVER.IMS_PER_BATCH
            shares = share * torch.stack([value.float() for value in values.values()])
            # Read now, the host waits only for the forward pass, and runs ahead of all the rest.
            numbers = shares.tolist()
            # DDP averages over processes, and the shares already add up to one.
            self.scaler.scale(shares[:num_losses].sum() * self.job.comm.world_size).backward()
        return dict(zip(values, numbers, strict=True))

    def _non_finite_loss(self, losses: list[str], samples: list[Sample]) -> Diverged:
        names = [sample.get("name") or sample.get("file_name") for sample in samples]
        return Diverged(
            f"The loss is not finite at step {self.iter}",
            f" ({', '.join(losses)}), on {capped(names, 16)}. Check these samples.",
        )

    def close(self) -> None:
        """Ends the workers of our own loader."""
        if isinstance(self._data_loader_iter, Generator):
            self._data_loader_iter.close()

    def optimizer_state(self) -> dict[int, StateDict]:
        """Returns the optimizer's state on the CPU, by each parameter's position in the model.

        Its position in the optimizer would change with the config's rates and decay.
        """
        saved = {}
        for index, parameter in enumerate(self.model.parameters()):
            if parameter in self.optimizer.state:
                state = self.optimizer.state[parameter]
                saved[index] = tree_map_only(torch.Tensor, lambda value: value.cpu(), state)
        return saved

    def load_state(self, optimizer: dict[int, StateDict], scaler: Json) -> None:
        """Loads what ``optimizer_state`` and the loss scaler's ``state_dict`` have returned."""
        for index, parameter in enumerate(self.model.parameters()):
            if index in optimizer and parameter.requires_grad:
                self.optimizer.state[parameter] = optimizer[index]
        self.optimizer.load_state_dict(self.optimizer.state_dict())  # Moves it to the device.
        _start_momentum(self.optimizer)
        if scaler:
            self.scaler.load_state_dict(scaler)


def _start_momentum(optimizer: torch.optim.Optimizer) -> None:
    """Fused SGD would leave its buffers uninitialised if it skipped its first step."""
    for group in optimizer.param_groups:
        if group.get("momentum"):
            for p in group["params"]:
                optimizer.state[p].setdefault("momentum_buffer", torch.zeros_like(p))


def _create_ddp_model(model: nn.Module, device: torch.device) -> DistributedDataParallel:
    sync_norms = [module for module in model.modules() if isinstance(module, nn.SyncBatchNorm)]
    if device.type == "cpu" and sync_norms:
        raise InputError("SyncBN across processes needs GPUs. On CPUs use NORM naiveSyncBN.")
    group = dist.new_group(backend="nccl") if device.type == "cuda" else None
    for norm in sync_norms:
        norm.process_group = group
    # With device_ids, DDP would move every input to the GPU in a blocking copy.
    return DistributedDataParallel(model, broadcast_buffers=False, process_group=group)


def _memory_advice(micro_batch: int) -> str:
    if micro_batch > 1:
        return (
            f"Lower SOLVER.MICRO_BATCH from {micro_batch} and add --resume. "
            "The global batch stays as it is."
        )
    return (
        "SOLVER.MICRO_BATCH is already 1. Add --resume with SOLVER.AMP.ENABLED True or, with GN, "
        "MODEL.GN.RECOMPUTE all. Or lower the INPUT sizes, in a run with another --out."
    )
