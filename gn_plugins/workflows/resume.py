"""What may change between the parts of one run."""

import logging
from collections.abc import Mapping
from typing import Any

from detectron2.config import CfgNode, get_cfg

from ..config import Changes, Settings, add_gn_config, as_lists, flatten, get_value
from ..engine.job import Job, names_of
from ..engine.results_folder import result_files
from ..engine.run_folder import RunFolder
from ..errors import InputError, capped
from ..modeling.builders import META_ARCH, OURS_FOR_STOCK
from ..modeling.norm_table import WIDE_GN
from ..weights.contents import ADOPTED_KEYS
from ..weights.settings import SHAPE_KEYS, wide_norms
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
    "HOOKS",
    "MODEL.PYTHON_CONFIG",
    "MODEL.RETINANET.TOPK_CANDIDATES_TEST",
    "MODEL.RETINANET.SCORE_THRESH_TEST",
    "MODEL.RETINANET.NMS_THRESH_TEST",
    "MODEL.CATEGORY_IDS",
    "MODEL.ROI_HEADS.SCORE_THRESH_TEST",
    "MODEL.ROI_HEADS.NMS_THRESH_TEST",
    "MODEL.RPN.PRE_NMS_TOPK_",
    "MODEL.RPN.POST_NMS_TOPK_",
    "INPUT.RANDOM_FLIP",
    "INPUT.TRAINED_SIDE",
    "FLOAT32_PRECISION",
    "CUDNN_BENCHMARK",
    "OUTPUT_DIR",
    "VIS_PERIOD",
)
_MAY_NOT_CHANGE = ("SOLVER.IMS_PER_BATCH", "SOLVER.OPTIMIZER")


def settled_before(settings: Settings, saved: Mapping[str, Any]) -> Changes:
    def holds(key: str) -> bool:
        # A file's preprocessing was accepted when the run began, and may have been completed since.
        unset = not settings.given(key) or (key == "SEED" and settings[key] < 0)
        return unset or (key in ADOPTED_KEYS and not settings.typed(key))

    settled = {key: saved[key] for key in _SETTLED if key in saved and holds(key)}
    if saved.get("MODEL.WEIGHTS") and saved.get("MODEL.RESNETS.NORM") in ("GN", WIDE_GN):
        # Converted weights brought their shape. What the user has typed since is still refused.
        same_weights = settings["MODEL.WEIGHTS"] == saved["MODEL.WEIGHTS"]
        settled |= {
            key: saved[key] for key in SHAPE_KEYS if same_weights and not settings.typed(key)
        }
    return settled | wide_norms(settings, saved)


def require_same_run(job: Job, state: Mapping[str, Any]) -> None:
    """Say which changed settings apply from here on, and refuse the others by name."""
    cfg, saved = job.cfg, _as_today(state["settings"], job.cfg)
    changed = [
        key
        for key, value in flatten(cfg).items()
        if key in saved and as_lists(value) != as_lists(saved[key])
    ]
    lines = {key: f"{key} ({saved[key]!r:.60} -> {get_value(cfg, key)!r:.60})" for key in changed}
    refused = [
        lines[key] for key in changed if key in _MAY_NOT_CHANGE or not key.startswith(_MAY_CHANGE)
    ]
    before, now = state.get("augmentations", []), names_of(job.extra_augmentations)
    refused += [f"the augmentations ({before} -> {now})"] * (before != now)
    if refused:
        raise InputError(f"These cannot change on resume: {capped(refused)}. {NEW_RUN_REMEDY}")
    if state["steps_done"] > cfg.SOLVER.MAX_ITER:
        raise InputError(
            f"SOLVER.MAX_ITER is {cfg.SOLVER.MAX_ITER}, but {state['steps_done']} steps are done."
        )
    for key in changed:
        if key != "OUTPUT_DIR":
            logger.info(f"Changed for the rest of the run: {lines[key]}")


def require_same_minutes(job: Job, minutes: float, folder: RunFolder) -> None:
    """Refuses --minutes on a resume, unless it repeats the command of an interrupted run."""
    steps = job.cfg.SOLVER.MAX_ITER
    if folder.final.exists() and (result_files(folder.path) or not job.validation):
        raise InputError(
            f"{folder.path} has finished its {steps} steps, and --minutes sets only a new run's "
            f"length. To train for {minutes:g} more minutes, replace --resume with --weights "
            f"{folder.final} and choose another --out. To lengthen this run, replace --minutes "
            f"with a SOLVER.MAX_ITER above {steps}."
        )
    if minutes != job.minutes:
        remedy = "Leave it out" if job.minutes is None else f"Repeat --minutes {job.minutes}"
        raise InputError(
            f"This run's length was set to {steps} steps when it began, and --minutes {minutes:g} "
            f"cannot change it. {remedy} to finish the run."
        )


def _as_today(settings: Mapping[str, Any], cfg: CfgNode) -> dict[str, Any]:
    """A key that came after the run began was at its default, and older runs name detectron2's builders."""
    defaults = get_cfg()
    add_gn_config(defaults)
    saved, present = flatten(defaults) | dict(settings), flatten(cfg)
    if OURS_FOR_STOCK.get(saved[META_ARCH]) == present[META_ARCH]:
        saved["MODEL.GN.IGNORE_PADDING"] = False
    swapped = (
        key
        for key, value in saved.items()
        if isinstance(value, str) and OURS_FOR_STOCK.get(value, ()) == present.get(key)
    )
    return saved | {key: present[key] for key in swapped}
