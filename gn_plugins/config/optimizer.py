"""The optimizer that a config names."""

from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.solver import get_default_optimizer_params
from detectron2.solver.build import maybe_add_gradient_clipping
from torch import nn

from ..errors import InputError

Group = dict[str, Any]


def build_optimizer(cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
    """Builds the optimizer that SOLVER.OPTIMIZER names, in place of detectron2's function.

    Args:
        cfg: A config with the plugin's keys.
        model: The model, already on its device.

    Returns:
        Fused SGD or AdamW, which clips gradients if the config says so.
    """
    solver = cfg.SOLVER
    if solver.OPTIMIZER == "SGD":
        options = {"momentum": solver.MOMENTUM, "nesterov": solver.NESTEROV}
    elif solver.OPTIMIZER == "AdamW":
        options = {"betas": tuple(solver.BETAS or (solver.MOMENTUM, 0.99))}
    else:
        raise InputError(f"SOLVER.OPTIMIZER is {solver.OPTIMIZER!r}; use one of SGD, AdamW.")
    groups = get_default_optimizer_params(
        model,
        base_lr=solver.BASE_LR,
        weight_decay_norm=solver.WEIGHT_DECAY_NORM,
        bias_lr_factor=solver.BIAS_LR_FACTOR,
        weight_decay_bias=solver.WEIGHT_DECAY_BIAS,
    )
    if solver.BACKBONE_LR_FACTOR != 1:
        groups = _with_own_backbone_rate(groups, model, solver.BASE_LR, solver.BACKBONE_LR_FACTOR)
    clipped = maybe_add_gradient_clipping(cfg, getattr(torch.optim, solver.OPTIMIZER))
    return clipped(groups, solver.BASE_LR, weight_decay=solver.WEIGHT_DECAY, fused=True, **options)


def _with_own_backbone_rate(
    groups: list[Group], model: Any, rate: float, factor: float
) -> list[Group]:
    """Splits each group into its heads' part and its backbone's. The heads' groups come first."""
    # An FPN is new like the heads, so only the network below it counts.
    backbone = set(getattr(model.backbone, "bottom_up", model.backbone).parameters())
    split = []
    for in_backbone, scale in ((False, 1), (True, factor)):
        for group in groups:
            params = [p for p in group["params"] if (p in backbone) == in_backbone]
            if params:
                split.append(group | {"params": params, "lr": group.get("lr", rate) * scale})
    return split
