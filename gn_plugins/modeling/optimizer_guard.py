"""detectron2's DefaultTrainer always builds SGD. This stops it on a config that names another optimizer."""

from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from detectron2.config import CfgNode
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..errors import InputError

# The parts whose first step is still to come, and the optimizer that their config names.
_named: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()


def guard_optimizer(cfg: CfgNode, part: nn.Module) -> None:
    if cfg.SOLVER.OPTIMIZER != "SGD":
        _named[part] = cfg.SOLVER.OPTIMIZER
        _watch_steps()


@cache
def _watch_steps() -> None:
    register_optimizer_step_pre_hook(_check)


def _check(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for part, name in list(_named.items()):
        if {p for group in optimizer.param_groups for p in group["params"]}.isdisjoint(
            part.parameters()
        ):
            continue
        if isinstance(optimizer, torch.optim.SGD):
            raise InputError(
                f"SOLVER.OPTIMIZER is {name}, but this model is being trained with SGD. In your trainer, set "
                "build_optimizer = staticmethod(gn_plugins.build_optimizer), or set SOLVER.OPTIMIZER SGD."
            )
        del _named[part]
