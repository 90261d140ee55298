"""What a resumed run takes from its checkpoint, and what may change between its parts."""

import logging
from dataclasses import replace

from detectron2.config import CfgNode

from ..config import Proposal, Rule, Values, differing, get_value
from ..data.dataset import Dataset
from ..data.training_files import TrainingFiles
from ..engine.checkpoint import TrainerState
from ..engine.job import Job, names_of
from ..engine.results_folder import result_files
from ..engine.run_folder import RunFolder
from ..errors import InputError, capped
from ..modeling.builders import IOU_SCORES, JITTERED_BOXES, OURS_FOR_STOCK
from ..modeling.norm_table import WIDE_GN
from ..weights.contents import ADOPTED_KEYS
from ..weights.settings import SHAPE_KEYS, wide_norms
from .inputs import RunData

logger = logging.getLogger(__name__)

_REMEDY = "Repeat the run's own command, or give its checkpoint as --weights and another --out."
OTHER_FILES = f"The training data (DATASETS.TRAIN) has other files or labels than before. {_REMEDY}"
_SCHEDULE = ("SOLVER.MAX_ITER", "SOLVER.STEPS", "SOLVER.WARMUP_ITERS", "TEST.EVAL_PERIOD")
_MAY_CHANGE = (
    "SOLVER.",
    "TEST.",
    "DATASETS.",  # The training files are compared instead.
    "DATALOADER.NUM_WORKERS",
    "DATALOADER.CACHE_GB",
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
    "VIS_PERIOD",
)
_MAY_NOT_CHANGE = ("SOLVER.IMS_PER_BATCH", "SOLVER.OPTIMIZER")


def propose_saved(cfg: CfgNode, saved: Values, with_schedule: bool) -> list[Proposal]:
    """Proposes the values that a run's data, weights and timing gave it when it began.

    Args:
        cfg: The config as the user's command gives it.
        saved: The run's config, from its checkpoint.
        with_schedule: Whether the schedule was fitted to --minutes.
    """
    suggested = (
        "INPUT.VALUE_RANGE",
        "MODEL.ANCHOR_GENERATOR.SIZES",
        "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS",
        "MODEL.GN.REGROUP",
        "MODEL.TIMM.FREEZE_BN",
    )
    adapted = [*ADOPTED_KEYS, "MODEL.CLASS_NAMES", "MODEL.WEIGHTS", "MODEL.LICENCE"]
    adapted.append("DATASETS.HOLD_OUT")
    # An earlier release may have passed over what the config says of these.
    adapted += [key for key in (JITTERED_BOXES, IOU_SCORES) if not saved[key]]
    has_same_weights = cfg.MODEL.WEIGHTS and saved["MODEL.WEIGHTS"] == cfg.MODEL.WEIGHTS
    if has_same_weights and saved["MODEL.RESNETS.NORM"] in ("GN", WIDE_GN):
        adapted += SHAPE_KEYS  # Converted weights brought their shape.
    if with_schedule:
        adapted += _SCHEDULE
    return [
        Proposal(Rule.SUGGESTED, {key: saved[key] for key in suggested}),
        Proposal(Rule.ADAPTED, {key: saved[key] for key in adapted} | wide_norms(cfg, saved)),
    ]


def same_training_files(
    train: Dataset, data: RunData, files: TrainingFiles, state: TrainerState
) -> Dataset:
    """Returns ``train`` with the run's own files in their order, or refuses other data."""
    if not data.listed <= {*files.trained, *files.left_out}:
        raise InputError(OTHER_FILES)
    by_key = {record["key"]: record for record in train.records}
    records = [by_key[key] for key in files.trained if key in by_key]
    files.mark([train])
    # A file that was unreadable may have been mended.
    failed = state.failed
    changed = {
        r["key"]: r["name"] for r in records if files.has_changed(r) and r["name"] not in failed
    }
    records = [record for record in records if record["key"] not in changed]
    # Release 0.3.0 took images that have no labels for background.
    unlabelled = {record["key"] for record in train.unlabelled}.intersection(files.trained)
    lost = len(files.trained) - len(records) - len(unlabelled)
    if lost:
        message = f"{lost} of the run's {len(files.trained)} training files are gone or unreadable"
        if changed:
            message += f", or have been replaced ({capped([*changed.values()])})"
        if not records:
            raise InputError(f"{message}. Put them back.")
        if not data.skip_bad:
            raise InputError(f"{message}. Put them back, or add --skip-bad.")
        logger.warning(f"{message}, so the run continues without them.")
    return replace(train, records=records)


def require_same_run(job: Job, state: TrainerState) -> None:
    """Logs the changed settings that apply from here on, and refuses the others by name."""
    allowed = []
    refused = []
    for key, before in differing(job.cfg, state.settings).items():
        value = get_value(job.cfg, key)
        is_our_builder = (before, value) in OURS_FOR_STOCK.items()
        if is_our_builder or key == "OUTPUT_DIR":
            continue
        change = f"{key} ({before!r:.60} -> {value!r:.60})"
        if key.startswith(_MAY_CHANGE) and key not in _MAY_NOT_CHANGE:
            allowed.append(change)
        else:
            refused.append(change)
    augmentations = names_of(job.extra_augmentations)
    if augmentations != state.augmentations:
        refused.append(f"the augmentations ({state.augmentations} -> {augmentations})")
    if refused:
        raise InputError(f"These cannot change on resume: {capped(refused)}. {_REMEDY}")
    if not job.pace and state.steps_done > job.cfg.SOLVER.MAX_ITER:
        raise InputError(
            f"SOLVER.MAX_ITER is {job.cfg.SOLVER.MAX_ITER}, but {state.steps_done} steps are done."
        )
    for change in allowed:
        logger.info(f"Changed for the rest of the run: {change}")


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
            f"This run's length was set when it began, and --minutes {minutes:g} cannot change it. "
            f"{remedy} to finish the run."
        )
