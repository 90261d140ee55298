"""One optimizer step over a global batch, on any number of devices."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from detectron2.config import CfgNode
from detectron2.modeling import GeneralizedRCNN
from detectron2.solver import build_lr_scheduler, build_optimizer, get_default_optimizer_params
from detectron2.solver.build import maybe_add_gradient_clipping
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..errors import InputError, capped
from ..modeling.rcnn import GNGeneralizedRCNN, pool_in_full_precision, skip_unmasked_objects
from .devices import autocast_dtype, naming_memory_setting
from .distributed import World
from .tasks import Samples


class Stepper:
    """Accumulates this process's micro-batches and synchronises gradients once, on the last."""

    def __init__(self, cfg: CfgNode, model: nn.Module, device: torch.device, world: World) -> None:
        self.batch, self.processes, self.device = cfg.SOLVER.IMS_PER_BATCH, world.size, device
        self.optimizer = _build_optimizer(cfg, model)
        self.scheduler = build_lr_scheduler(cfg, self.optimizer)
        self.dtype = autocast_dtype(cfg, device)
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.dtype == torch.float16)
        if isinstance(model, GeneralizedRCNN):
            skip_unmasked_objects(model)
            if not isinstance(model, GNGeneralizedRCNN):
                pool_in_full_precision(model)
        self.model: Any = model if world.size == 1 else _replicated(model, device)

    def __call__(self, step: int, micro_batches: Sequence[Samples]) -> dict[str, float]:
        """Returns this process's share of each loss: summed over processes, it is the batch's mean."""
        # The rate is a function of the step alone, so a resumed run has no schedule state to get wrong.
        self.scheduler.last_epoch = step
        for group, rate in zip(self.optimizer.param_groups, self.scheduler.get_lr(), strict=True):
            group["lr"] = rate
        self.optimizer.zero_grad()
        totals: dict[str, float] = defaultdict(float)
        for samples in micro_batches:
            waits = isinstance(self.model, DistributedDataParallel) and samples is not micro_batches[-1]
            with self.model.no_sync() if waits else nullcontext(), naming_memory_setting(_remedy(samples)):
                losses = self._losses(step, samples)
                share = len(samples) / self.batch
                # DDP averages over processes, and the shares already add up to one.
                self.scaler.scale(torch.stack([*losses.values()]).sum() * share * self.processes).backward()
            for name, loss in losses.items():
                totals[name] += loss.item() * share
        self.scaler.unscale_(self.optimizer)  # Clipping, inside the step, must see true gradients.
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return dict(totals)

    @property
    def rate(self) -> float:
        return self.optimizer.param_groups[0]["lr"]

    def state_dict(self) -> dict[str, Any]:
        # By position in the model and not in the optimizer, whose groups follow the config's rates and decay.
        state = self.optimizer.state
        moments = {
            index: {name: value.cpu() for name, value in state[p].items()}
            for index, p in enumerate(self.model.parameters())
            if p in state
        }
        return {"optimizer": moments, "scaler": self.scaler.state_dict()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        moments = {p: saved["optimizer"].get(index) for index, p in enumerate(self.model.parameters())}
        grouped = [moments[p] for group in self.optimizer.param_groups for p in group["params"]]
        state = {index: entry for index, entry in enumerate(grouped) if entry is not None}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        if saved["scaler"]:
            self.scaler.load_state_dict(saved["scaler"])

    def _losses(self, step: int, samples: Samples) -> dict[str, Tensor]:
        torch.manual_seed(samples[0]["seed"])
        try:
            with torch.autocast(self.device.type, self.dtype, enabled=self.dtype is not None):
                losses = {name: loss.float() for name, loss in self.model(samples).items()}
            broken = [name for name, loss in losses.items() if not math.isfinite(loss.item())]
        except FloatingPointError:  # detectron2's RPN raises this before any loss is computed.
            broken = ["proposals"]
        if broken:
            raise InputError(
                f"The loss is not finite at step {step} ({', '.join(broken)}), on "
                f"{capped([sample['name'] for sample in samples], 16)}. Earlier checkpoints are intact: "
                "check these samples, or lower SOLVER.BASE_LR and add --resume."
            )
        return losses


def _build_optimizer(cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
    solver = cfg.SOLVER
    if solver.OPTIMIZER == "SGD":
        return build_optimizer(cfg, model)
    groups = get_default_optimizer_params(
        model,
        base_lr=solver.BASE_LR,
        weight_decay_norm=solver.WEIGHT_DECAY_NORM,
        bias_lr_factor=solver.BIAS_LR_FACTOR,
        weight_decay_bias=solver.WEIGHT_DECAY_BIAS,
    )
    adamw = maybe_add_gradient_clipping(cfg, torch.optim.AdamW)
    return adamw(
        groups, solver.BASE_LR, (solver.MOMENTUM, 0.99), weight_decay=solver.WEIGHT_DECAY, fused=True
    )


def _replicated(model: nn.Module, device: torch.device) -> DistributedDataParallel:
    if device.type == "cpu":
        if any(isinstance(module, nn.SyncBatchNorm) for module in model.modules()):
            raise InputError("SyncBN across processes needs GPUs. On CPUs use NORM naiveSyncBN.")
        return DistributedDataParallel(model, broadcast_buffers=False)
    group = dist.new_group(backend="nccl")
    for module in model.modules():
        if isinstance(module, nn.SyncBatchNorm):
            module.process_group = group
    return DistributedDataParallel(model, [device.index], broadcast_buffers=False, process_group=group)


def _remedy(samples: Samples) -> str:
    if len(samples) > 1:
        return f"Lower SOLVER.MICRO_BATCH from {len(samples)}; the global batch stays as it is."
    return (
        "SOLVER.MICRO_BATCH is already 1: add SOLVER.AMP.ENABLED True or, with GN, MODEL.GN.RECOMPUTE all, "
        "or lower the INPUT sizes."
    )
