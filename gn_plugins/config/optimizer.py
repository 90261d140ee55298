"""The optimizer that a config names."""

from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.solver import get_default_optimizer_params
from detectron2.solver.build import maybe_add_gradient_clipping
from torch import nn

from ..errors import InputError


def build_optimizer(cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
    """Like detectron2's ``build_optimizer``, but it follows SOLVER.OPTIMIZER."""
    solver = cfg.SOLVER
    options: dict[str, dict[str, Any]] = {
        "SGD": {"momentum": solver.MOMENTUM, "nesterov": solver.NESTEROV},
        "AdamW": {"betas": tuple(solver.BETAS or (solver.MOMENTUM, 0.99))},
    }
    if solver.OPTIMIZER not in options:
        raise InputError(f"SOLVER.OPTIMIZER is {solver.OPTIMIZER!r}; use one of {', '.join(options)}.")
    groups = get_default_optimizer_params(
        model,
        base_lr=solver.BASE_LR,
        weight_decay_norm=solver.WEIGHT_DECAY_NORM,
        bias_lr_factor=solver.BIAS_LR_FACTOR,
        weight_decay_bias=solver.WEIGHT_DECAY_BIAS,
    )
    clipped = maybe_add_gradient_clipping(cfg, getattr(torch.optim, solver.OPTIMIZER))
    return clipped(
        groups, solver.BASE_LR, weight_decay=solver.WEIGHT_DECAY, fused=True, **options[solver.OPTIMIZER]
    )
