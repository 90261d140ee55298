"""One optimizer step over a global batch, on any number of devices."""

from collections.abc import Sequence
from itertools import chain

import torch
import torch.distributed as dist
from detectron2.config import CfgNode
from detectron2.solver import LRMultiplier, build_lr_scheduler
from fvcore.common.param_scheduler import ParamScheduler
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..config import changed
from ..config.optimizer import build_optimizer
from ..data.records import Json, Sample
from ..errors import Diverged, InputError, capped
from ..seeding import seeded
from .checkpoint import StateDict
from .devices import autocast_dtype, catch_out_of_memory
from .distributed import Comm

# Sets the entries of a model's ``training_scores`` apart from its losses.
SCORE_PREFIX = "training/"


def non_finite_loss(step: int, losses: list[str], samples: list[str]) -> Diverged:
    """Returns the error that names these losses and the samples of their micro-batch."""
    return Diverged(
        f"The loss is not finite at step {step}",
        f" ({', '.join(losses)}), on {capped(samples, 16)}. Check these samples.",
    )


class TrainStep:
    """Accumulates this process's micro-batches, and synchronises gradients once, on the last.

    Nothing is read back from the device, which itself skips the update if a loss is not finite.

    Args:
        cfg: The run's config.
        model: The model, which is already on ``device``.
        device: This process's device.
        comm: This process's place in the run.
        lr_multiplier: A Python config's schedule. With None it follows from ``cfg``.
    """

    def __init__(
        self,
        cfg: CfgNode,
        model: nn.Module,
        device: torch.device,
        comm: Comm,
        lr_multiplier: ParamScheduler | None = None,
    ) -> None:
        self.batch_size = cfg.SOLVER.IMS_PER_BATCH
        self.world_size = comm.world_size
        self.device = device
        self.optimizer = build_optimizer(cfg, model)
        if lr_multiplier is None:
            # Since 0.6, detectron2 divides by the rate. The optimizer has its own.
            nonzero = changed(cfg, {"SOLVER.BASE_LR": cfg.SOLVER.BASE_LR or 1})
            self.scheduler = build_lr_scheduler(nonzero, self.optimizer)
        else:
            self.scheduler = LRMultiplier(self.optimizer, lr_multiplier, cfg.SOLVER.MAX_ITER)
        self.dtype = autocast_dtype(cfg, device)
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.dtype == torch.float16)
        self.model = self.bare_model = model
        self.gradient_group = None
        if comm.world_size > 1:
            self.model = _create_ddp_model(model, device)
            self.gradient_group = self.model.process_group
        self.diverged = torch.zeros((), device=device)
        _start_momentum(self.optimizer)

    def set_rates(self, position: float) -> None:
        """Takes the schedule's rates after ``position`` steps. It has no other state to resume."""
        self.scheduler.last_epoch = position
        for group, rate in zip(self.optimizer.param_groups, self.scheduler.get_lr(), strict=True):
            group["lr"] = rate

    def __call__(self, step: int, micro_batches: Sequence[list[Sample]]) -> dict[str, Tensor]:
        """Takes one optimizer step.

        Args:
            step: The number of steps before this one.
            micro_batches: This process's M parts of the global batch.

        Returns:
            For each loss and training score, each micro-batch's share of it, of shape (M,). The
            shares of all processes add up to the batch's mean.
        """
        self.optimizer.zero_grad()
        rows = []
        for samples in micro_batches:
            is_last = samples is micro_batches[-1]
            if isinstance(self.model, DistributedDataParallel) and not is_last:
                with self.model.no_sync():
                    rows.append(self._forward_backward(step, samples))
            else:
                rows.append(self._forward_backward(step, samples))
        # A micro-batch may lack a loss that another one has.
        zero = torch.zeros_like(self.diverged)
        names = dict.fromkeys(chain(*rows))
        shares = torch.stack([row.get(name, zero) for name in names for row in rows])
        self._update(shares)
        return dict(zip(names, shares.split(len(rows)), strict=True))

    def _forward_backward(self, step: int, samples: list[Sample]) -> dict[str, Tensor]:
        """Returns the micro-batch's share of each loss and training score, as a scalar."""
        autocast = torch.autocast(self.device.type, self.dtype, enabled=self.dtype is not None)
        with catch_out_of_memory(_memory_advice(len(samples))):
            try:
                # Our models have generators of their own. The seed is for parts that use torch's.
                with seeded(samples[0]["seed"], self.device), autocast:
                    losses = self.model(samples)
            except FloatingPointError:  # detectron2's RPN raises this before it has a loss.
                names = [sample["name"] for sample in samples]
                raise non_finite_loss(step, ["proposals"], names) from None
            share = len(samples) / self.batch_size
            shares = share * torch.stack([loss.float() for loss in losses.values()])
            # DDP averages over processes, and the shares already add up to one.
            self.scaler.scale(shares.sum() * self.world_size).backward()
        row = dict(zip(losses, shares.detach(), strict=True))
        for name, score in getattr(self.bare_model, "training_scores", {}).items():
            row[SCORE_PREFIX + name] = share * score
        return row

    def _update(self, losses: Tensor) -> None:
        self.diverged += ~losses.sum().isfinite()
        if self.gradient_group is not None:
            dist.all_reduce(self.diverged, dist.ReduceOp.MAX, self.gradient_group)
        # A fused optimizer skips its step where this is 1. The loss scaler sets its own.
        self.optimizer.found_inf = self.diverged.clamp_(max=1)  # type: ignore[attr-defined]
        self.scaler.unscale_(self.optimizer)  # Clipping, inside the step, must see true gradients.
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def optimizer_state(self) -> dict[int, StateDict]:
        """Returns the optimizer's state on the CPU, by each parameter's position in the model.

        Its position in the optimizer would change with the config's rates and decay.
        """
        saved = {}
        for index, parameter in enumerate(self.model.parameters()):
            if parameter in self.optimizer.state:
                state = self.optimizer.state[parameter]
                saved[index] = {name: value.cpu() for name, value in state.items()}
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
