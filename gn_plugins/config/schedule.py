"""Keeps a recipe's schedule in proportion when its length or batch changes."""

import math
from collections.abc import Mapping
from typing import Any

from detectron2.config import CfgNode

from ..errors import InputError
from .keys import set_value


def follow_command_line(cfg: CfgNode, given: Mapping[str, Any]) -> None:
    """Rescale the recipe in ``cfg`` for a batch or length in ``given``, whose own values win afterwards."""
    solver = cfg.SOLVER
    for key in ("IMS_PER_BATCH", "MAX_ITER"):
        if min(solver[key], given.get(f"SOLVER.{key}", 1)) < 1:
            raise InputError(f"SOLVER.{key} must be at least 1.")
    if "SOLVER.IMS_PER_BATCH" in given:
        # The linear scaling rule: the same samples in all, and the same rate for each.
        ratio = given["SOLVER.IMS_PER_BATCH"] / solver.IMS_PER_BATCH
        solver.MICRO_BATCH = recipe_micro_batch(cfg)
        # Adam turns unstable if its rate grows faster than the root of the batch.
        solver.BASE_LR *= ratio if solver.OPTIMIZER == "SGD" else min(ratio, ratio**0.5)
        _set_length(cfg, max(1, round(solver.MAX_ITER / ratio)))
    if "SOLVER.MAX_ITER" in given:
        _set_length(cfg, given["SOLVER.MAX_ITER"])


def at_length(cfg: CfgNode, max_iter: int) -> dict[str, Any]:
    """MAX_ITER, with the rate's drops and the warm-up moved in proportion."""
    solver, ratio = cfg.SOLVER, max_iter / cfg.SOLVER.MAX_ITER
    steps = {round(step * ratio) for step in solver.STEPS}
    # A run that hands back its best model keeps its number of candidates.
    candidates = (
        {"TEST.EVAL_PERIOD": math.ceil(cfg.TEST.EVAL_PERIOD * ratio)} if cfg.TEST.KEEP_BEST else {}
    )
    return candidates | {
        "SOLVER.STEPS": tuple(sorted(step for step in steps if 0 < step < max_iter)),
        "SOLVER.WARMUP_ITERS": round(solver.WARMUP_ITERS * ratio),
        "SOLVER.MAX_ITER": max_iter,
    }


def _set_length(cfg: CfgNode, max_iter: int) -> None:
    for key, value in at_length(cfg, max_iter).items():
        set_value(cfg, key, value)


def recipe_micro_batch(cfg: CfgNode) -> int:
    """MICRO_BATCH, or else what each device takes in the recipe; detectron2's recipes assume eight."""
    solver = cfg.SOLVER
    if solver.MICRO_BATCH:
        return solver.MICRO_BATCH
    if solver.REFERENCE_WORLD_SIZE:
        return max(solver.IMS_PER_BATCH // solver.REFERENCE_WORLD_SIZE, 1)
    return max(solver.IMS_PER_BATCH // 8, 2)
