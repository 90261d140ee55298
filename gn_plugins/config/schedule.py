"""Keeps a recipe's schedule in proportion when its length or its batch size changes."""

import math

from detectron2.config import CfgNode

from ..errors import InputError
from .keys import Values, changed

MAX_ITER = "SOLVER.MAX_ITER"
_BATCH = "SOLVER.IMS_PER_BATCH"


def rescaled_for(cfg: CfgNode, values: Values) -> CfgNode:
    """Returns ``cfg`` with its schedule rescaled for the batch size or length among ``values``."""
    for key, current in ((_BATCH, cfg.SOLVER.IMS_PER_BATCH), (MAX_ITER, cfg.SOLVER.MAX_ITER)):
        if min(current, values.get(key, 1)) < 1:
            raise InputError(f"{key} must be at least 1.")
    if _BATCH in values:
        cfg = changed(cfg, _at_batch_size(cfg, values[_BATCH]))
    if MAX_ITER in values:
        cfg = changed(cfg, at_length(cfg, values[MAX_ITER]))
    return cfg


def at_length(cfg: CfgNode, max_iter: int) -> Values:
    """Returns the schedule for ``max_iter`` steps, with the decay and the warm-up in proportion."""
    ratio = max_iter / cfg.SOLVER.MAX_ITER
    steps = {round(step * ratio) for step in cfg.SOLVER.STEPS}
    values = {
        "SOLVER.STEPS": tuple(sorted(step for step in steps if 0 < step < max_iter)),
        "SOLVER.WARMUP_ITERS": round(cfg.SOLVER.WARMUP_ITERS * ratio),
        MAX_ITER: max_iter,
    }
    if cfg.TEST.KEEP_BEST:  # It keeps the number of models that it chooses from.
        values["TEST.EVAL_PERIOD"] = math.ceil(cfg.TEST.EVAL_PERIOD * ratio)
    return values


def _at_batch_size(cfg: CfgNode, batch: int) -> Values:
    """The linear scaling rule: the same samples in all, and the same rate for each."""
    solver = cfg.SOLVER
    ratio = batch / solver.IMS_PER_BATCH
    rate_factor = ratio
    if solver.OPTIMIZER != "SGD":
        # Adam turns unstable if its rate grows faster than the root of the batch size.
        rate_factor = min(ratio, ratio**0.5)
    return {
        "SOLVER.MICRO_BATCH": recipe_micro_batch(cfg),
        "SOLVER.BASE_LR": solver.BASE_LR * rate_factor,
        **at_length(cfg, max(1, round(solver.MAX_ITER / ratio))),
    }


def recipe_micro_batch(cfg: CfgNode) -> int:
    """Returns SOLVER.MICRO_BATCH, or else what each GPU takes in the recipe."""
    solver = cfg.SOLVER
    if solver.MICRO_BATCH:
        return solver.MICRO_BATCH
    if solver.REFERENCE_WORLD_SIZE:
        return max(solver.IMS_PER_BATCH // solver.REFERENCE_WORLD_SIZE, 1)
    return max(solver.IMS_PER_BATCH // 8, 2)  # detectron2's recipes assume eight GPUs.
