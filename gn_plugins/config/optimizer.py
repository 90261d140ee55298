"""The optimizer that a config names."""

from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.solver import get_default_optimizer_params
from detectron2.solver.build import maybe_add_gradient_clipping
from torch import Tensor

from ..errors import require_one_of
from ..ops.muon import Muon, hidden_weights
from .serving import OPTIMIZER_KEYS, serve

Group = dict[str, Any]
OPTIMIZERS = {"SGD": torch.optim.SGD, "AdamW": torch.optim.AdamW, "Muon": Muon}


def build_optimizer(cfg: CfgNode, model: Any) -> torch.optim.Optimizer:
    """Builds the optimizer that SOLVER.OPTIMIZER names, in place of detectron2's function.

    Args:
        cfg: A config with the plugin's keys.
        model: The model, already on its device.

    Returns:
        Fused SGD, AdamW or Muon, which clips gradients if the config says so.
    """
    solver = cfg.SOLVER
    require_one_of("SOLVER.OPTIMIZER", solver.OPTIMIZER, OPTIMIZERS)
    options = {"betas": tuple(solver.BETAS or (solver.MOMENTUM, 0.99))}
    if solver.OPTIMIZER == "SGD":
        options = {"momentum": solver.MOMENTUM, "nesterov": solver.NESTEROV}
    groups = get_default_optimizer_params(
        model,
        base_lr=solver.BASE_LR,
        weight_decay_norm=solver.WEIGHT_DECAY_NORM,
        bias_lr_factor=solver.BIAS_LR_FACTOR,
        weight_decay_bias=solver.WEIGHT_DECAY_BIAS,
    )
    if solver.BACKBONE_LR_FACTOR != 1:
        # An FPN is new like the heads, so only the network below it counts.
        backbone = getattr(model.backbone, "bottom_up", model.backbone)
        groups, pretrained = _split(groups, set(backbone.parameters()))
        for group in pretrained:
            group["lr"] = group.get("lr", solver.BASE_LR) * solver.BACKBONE_LR_FACTOR
        groups += pretrained
    if solver.OPTIMIZER == "Muon":
        groups, hidden = _split(groups, hidden_weights(model))
        groups += [group | {"muon": True} for group in hidden]
    serve(model, OPTIMIZER_KEYS)
    clipped = maybe_add_gradient_clipping(cfg, OPTIMIZERS[solver.OPTIMIZER])
    return clipped(groups, solver.BASE_LR, weight_decay=solver.WEIGHT_DECAY, fused=True, **options)


def _split(groups: list[Group], chosen: set[Tensor]) -> list[list[Group]]:
    """Returns the groups without the ``chosen`` parameters, and the groups of those alone."""
    halves: list[list[Group]] = [[], []]
    for group in groups:
        for is_chosen, half in zip((False, True), halves, strict=True):
            params = [p for p in group["params"] if (p in chosen) == is_chosen]
            if params:
                half.append(group | {"params": params})
    return halves
