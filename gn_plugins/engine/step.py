"""One optimizer step over a global batch, on any number of devices."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from detectron2.config import CfgNode
from detectron2.solver import LRMultiplier, build_lr_scheduler
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..config import changed
from ..config.optimizer import build_optimizer
from ..data.records import Json, Sample
from ..errors import InputError
from ..seeding import seeded
from .checkpoint import StateDict
from .devices import autocast_dtype, naming_memory_setting
from .distributed import Comm
from .step_log import NonFiniteLoss


class TrainStep:
    """Accumulates this process's micro-batches and synchronises gradients once, on the last.

    Nothing is read back from the device, which itself skips the update after a loss that is not finite.
    """

    def __init__(
        self,
        cfg: CfgNode,
        model: nn.Module,
        device: torch.device,
        comm: Comm,
        lr_multiplier: Any = None,
    ) -> None:
        self.batch, self.processes, self.device = cfg.SOLVER.IMS_PER_BATCH, comm.world_size, device
        self.optimizer = build_optimizer(cfg, model)
        self.scheduler = _build_scheduler(cfg, self.optimizer, lr_multiplier)
        self.dtype = autocast_dtype(cfg, device)
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.dtype == torch.float16)
        self.model: Any = model if comm.world_size == 1 else _replicated(model, device)
        self.gradient_group: Any = None if comm.world_size == 1 else self.model.process_group
        self.diverged = torch.zeros((), device=device)
        _start_momentum(self.optimizer)

    def __call__(self, step: int, micro_batches: Sequence[list[Sample]]) -> dict[str, Tensor]:
        """Each micro-batch's share of each loss: summed, over processes too, they are the batch's mean."""
        # The rate is a function of the step alone, so a resumed run has no schedule state to get wrong.
        self.scheduler.last_epoch = step
        for group, rate in zip(self.optimizer.param_groups, self.scheduler.get_lr(), strict=True):
            group["lr"] = rate
        self.optimizer.zero_grad()
        rows = []
        for samples in micro_batches:
            waits = (
                isinstance(self.model, DistributedDataParallel) and samples is not micro_batches[-1]
            )
            with (
                self.model.no_sync() if waits else nullcontext(),
                naming_memory_setting(_remedy(samples)),
            ):
                losses = self._losses(step, samples)
                shares = torch.stack([*losses.values()]) * (len(samples) / self.batch)
                # DDP averages over processes, and the shares already add up to one.
                self.scaler.scale(shares.sum() * self.processes).backward()
            rows.append(dict(zip(losses, shares.detach(), strict=True)))
        zero = torch.zeros_like(self.diverged)
        names = dict.fromkeys(name for row in rows for name in row)
        table = torch.stack([row.get(name, zero) for name in names for row in rows]).view(
            len(names), -1
        )
        self._update(table)
        return dict(zip(names, table, strict=True))

    def _update(self, losses: Tensor) -> None:
        self.diverged += ~losses.sum().isfinite()
        if self.gradient_group is not None:
            dist.all_reduce(self.diverged, dist.ReduceOp.MAX, self.gradient_group)
        # A fused optimizer skips its step where this is 1. The loss scaler sets its own.
        self.optimizer.found_inf = self.diverged.clamp_(max=1)  # type: ignore[attr-defined]
        self.scaler.unscale_(self.optimizer)  # Clipping, inside the step, must see true gradients.
        self.scaler.step(self.optimizer)
        self.scaler.update()

    @property
    def rate(self) -> float:
        return self.optimizer.param_groups[0]["lr"]

    def optimizer_state(self) -> dict[int, StateDict]:
        # By position in the model and not in the optimizer, whose groups follow the config's rates and decay.
        state = self.optimizer.state
        return {
            index: {name: value.cpu() for name, value in state[p].items()}
            for index, p in enumerate(self.model.parameters())
            if p in state
        }

    def load_state(self, optimizer: dict[int, StateDict], scaler: Json) -> None:
        moments = {p: optimizer.get(index) for index, p in enumerate(self.model.parameters())}
        grouped = [moments[p] for group in self.optimizer.param_groups for p in group["params"]]
        state = {index: entry for index, entry in enumerate(grouped) if entry is not None}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        _start_momentum(self.optimizer)
        if scaler:
            self.scaler.load_state_dict(scaler)

    def _losses(self, step: int, samples: list[Sample]) -> dict[str, Tensor]:
        # Our models draw from generators of their own. The seed is for parts that use torch's.
        autocast = torch.autocast(self.device.type, self.dtype, enabled=self.dtype is not None)
        try:
            with seeded(samples[0]["seed"], self.device), autocast:
                return {name: loss.float() for name, loss in self.model(samples).items()}
        except FloatingPointError:  # detectron2's RPN raises this before any loss is computed.
            raise NonFiniteLoss.of(
                step, ["proposals"], [sample["name"] for sample in samples]
            ) from None


def _build_scheduler(cfg: CfgNode, optimizer: torch.optim.Optimizer, multiplier: Any) -> Any:
    if multiplier is not None:
        return LRMultiplier(optimizer, multiplier, cfg.SOLVER.MAX_ITER)
    # Since 0.6, detectron2 divides by the rate. The optimizer has its own.
    return build_lr_scheduler(changed(cfg, {"SOLVER.BASE_LR": cfg.SOLVER.BASE_LR or 1}), optimizer)


def _start_momentum(optimizer: torch.optim.Optimizer) -> None:
    """Fused SGD would leave its buffers uninitialised if it skipped its first step."""
    for group in optimizer.param_groups:
        for p in group["params"] if group.get("momentum") else ():
            if "momentum_buffer" not in optimizer.state[p]:
                optimizer.state[p]["momentum_buffer"] = torch.zeros_like(p)


def _replicated(model: nn.Module, device: torch.device) -> DistributedDataParallel:
    if device.type == "cpu":
        if any(isinstance(module, nn.SyncBatchNorm) for module in model.modules()):
            raise InputError("SyncBN across processes needs GPUs. On CPUs use NORM naiveSyncBN.")
        return DistributedDataParallel(model, broadcast_buffers=False)
    group = dist.new_group(backend="nccl")
    for module in model.modules():
        if isinstance(module, nn.SyncBatchNorm):
            module.process_group = group
    return DistributedDataParallel(
        model, [device.index], broadcast_buffers=False, process_group=group
    )


def _remedy(samples: list[Sample]) -> str:
    if len(samples) > 1:
        return f"Lower SOLVER.MICRO_BATCH from {len(samples)} and add --resume. The global batch stays as it is."
    return (
        "SOLVER.MICRO_BATCH is already 1. Add --resume with SOLVER.AMP.ENABLED True or, with GN, "
        "MODEL.GN.RECOMPUTE all. Or lower the INPUT sizes, in a run with another --out."
    )
