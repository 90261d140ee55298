"""What may change between the parts of one run."""

import logging
from collections.abc import Mapping
from typing import Any

from detectron2.config import CfgNode, get_cfg

from ..config import add_gn_config, as_lists, flatten, get_value, set_value
from ..config.load import COMMAND_LINE
from ..errors import InputError, capped
from ..weights.settings import ADOPTED_KEYS
from .training_files import NEW_RUN_REMEDY

logger = logging.getLogger(__name__)

# Settled when the run began, by chance, by its data or by its first weights.
_SETTLED = ("SEED", "MODEL.WEIGHTS", "INPUT.VALUE_RANGE", *ADOPTED_KEYS)
_MAY_CHANGE = (
    "SOLVER.",
    "TEST.",
    "DATASETS.",  # The training files are compared instead.
    "DATALOADER.NUM_WORKERS",
    "DATALOADER.SKIP_BAD",
    "DATALOADER.MAX_BAD_SHARE",
    "INPUT.MIN_SIZE_TEST",
    "INPUT.MAX_SIZE_TEST",
    "MODEL.DEVICE",
    "MODEL.GN.RECOMPUTE",
    "MODEL.GN.CHANNELS_LAST",
    "MODEL.GN.BATCHING",
    "MODEL.GN.COMPILE",
    "MONITOR.",
    "MODEL.CATEGORY_IDS",
    "MODEL.ROI_HEADS.SCORE_THRESH_TEST",
    "MODEL.ROI_HEADS.NMS_THRESH_TEST",
    "MODEL.RPN.PRE_NMS_TOPK_",
    "MODEL.RPN.POST_NMS_TOPK_",
    "INPUT.RANDOM_FLIP",
    "FLOAT32_PRECISION",
    "CUDNN_BENCHMARK",
    "OUTPUT_DIR",
    "VIS_PERIOD",
)
_MAY_NOT_CHANGE = ("SOLVER.IMS_PER_BATCH", "SOLVER.OPTIMIZER")


def keep_settled(cfg: CfgNode, explicit: Mapping[str, str], saved: Mapping[str, Any]) -> None:
    for key in _SETTLED:
        unset = key not in explicit or (key == "SEED" and cfg.SEED < 0)
        # A file's preprocessing was accepted when the run began, and may have been completed since.
        if key in saved and (unset or (key in ADOPTED_KEYS and explicit[key] != COMMAND_LINE)):
            set_value(cfg, key, saved[key])


def require_same_run(cfg: CfgNode, state: Mapping[str, Any]) -> None:
    """Say which changed settings apply from here on, and refuse the others by name."""
    saved = _defaults() | state["settings"]  # A key that came after the run began was at its default.
    changed = [
        key for key, value in flatten(cfg).items() if key in saved and as_lists(value) != as_lists(saved[key])
    ]
    lines = {key: f"{key} ({saved[key]!r:.60} -> {get_value(cfg, key)!r:.60})" for key in changed}
    refused = [lines[key] for key in changed if key in _MAY_NOT_CHANGE or not key.startswith(_MAY_CHANGE)]
    if refused:
        raise InputError(f"These cannot change on resume: {capped(refused)}. {NEW_RUN_REMEDY}")
    if state["steps_done"] > cfg.SOLVER.MAX_ITER:
        raise InputError(
            f"SOLVER.MAX_ITER is {cfg.SOLVER.MAX_ITER}, but {state['steps_done']} steps are done."
        )
    for key in changed:
        if key != "OUTPUT_DIR":
            logger.info(f"Changed from here on: {lines[key]}")


def _defaults() -> dict[str, Any]:
    cfg = get_cfg()
    add_gn_config(cfg)
    return flatten(cfg)
