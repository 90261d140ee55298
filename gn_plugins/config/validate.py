"""Refuses settings that are out of range or that gn-plugins would not honour."""

import math
from collections.abc import Collection, Mapping
from itertools import pairwise

from detectron2 import modeling
from detectron2.config import CfgNode
from fvcore.common.registry import Registry

from ..errors import InputError, require_one_of
from ..extensions import IMPORT_HINT
from ..layers.init import INITIALIZATIONS
from ..modeling.backbones.mlp import ACTIVATIONS
from ..modeling.batching import BATCHING_MODES
from ..modeling.builders import OURS_FOR_STOCK
from ..modeling.memory_policy import RECOMPUTE_LEVELS
from ..modeling.meta_arch.classifier import LOSSES
from .keys import Values, flatten, get_value
from .load import default_config
from .optimizer import OPTIMIZERS
from .sources import Proposal, Rule

_CHOICES: dict[str, Collection[object]] = {
    "INPUT.FORMAT": ("BGR", "RGB"),
    "INPUT.RANDOM_FLIP": ("horizontal", "vertical", "none"),
    "INPUT.MIN_SIZE_TRAIN_SAMPLING": ("choice", "range"),
    "INPUT.MASK_FORMAT": ("polygon", "bitmask"),
    "INPUT.CROP.TYPE": ("relative_range", "relative", "absolute", "absolute_range"),
    "SOLVER.WARMUP_METHOD": ("linear", "constant"),
    "SOLVER.CLIP_GRADIENTS.CLIP_TYPE": ("value", "norm"),
    "SOLVER.OPTIMIZER": OPTIMIZERS,
    "SOLVER.AMP.DTYPE": ("auto", "bfloat16", "float16"),
    "MODEL.I3D.STEM_TIME_STRIDE": (1, 2),
    "TEST.NUM_CROPS": (1, 3),
    "MODEL.CLASSIFIER.INIT": ("default", *INITIALIZATIONS),
    "MODEL.CLASSIFIER.LOSS": LOSSES,
    "MODEL.MLP.ACTIVATION": ACTIVATIONS,
    "MODEL.GN.RECOMPUTE": RECOMPUTE_LEVELS,
    "MODEL.GN.BATCHING": BATCHING_MODES,
}
_AT_LEAST = {
    "SOLVER.BASE_LR": 0,
    "SOLVER.MICRO_BATCH": 0,
    "SOLVER.WARMUP_ITERS": 0,
    "SOLVER.CHECKPOINT_PERIOD": 1,
    "SOLVER.KEEP_CHECKPOINTS": 0,
    "DATALOADER.NUM_WORKERS": 0,
    "DATALOADER.CACHE_GB": 0,
    "MODEL.BACKBONE.FREEZE_AT": 0,
    "SOLVER.BACKBONE_LR_FACTOR": 0,
    "MODEL.ROI_HEADS.JITTERED_BOXES": 0,
    "INPUT.SCALE_JITTER": 0,
    "INPUT.CROP_SIZE": 32,
    "INPUT.VIDEO.NUM_FRAMES": 8,
    "INPUT.VIDEO.STRIDE": 1,
    "INPUT.VIDEO.FPS": 0,
    "MODEL.I3D.MOTION_GAIN": 0,
    "TEST.NUM_CLIPS": 1,
    "TEST.EVAL_PERIOD": 0,
    "TEST.MEDIAN_EPOCHS": 0,
    "MODEL.GN.NUM_GROUPS": 1,
    "MODEL.BN.BATCH": 0,
    "MODEL.BN.RENORM_R_MAX": 1,
    "MODEL.BN.RENORM_D_MAX": 0,
    "MODEL.VGG.WIDTH": 1,
    "MODEL.VGG.FC_DIM": 1,
    "MODEL.MLP.DEPTH": 1,
    "MODEL.MLP.WIDTH": 1,
    "MODEL.MLP.INPUT_SIZE": 1,
    "MONITOR.PERIOD": 0,
    "MONITOR.PROBE_SIZE": 0,
}
# How the keys start that have no effect unless another key is set.
_NEEDS = {
    "SOLVER.CLIP_GRADIENTS.": "SOLVER.CLIP_GRADIENTS.ENABLED",
    "SOLVER.AMP.": "SOLVER.AMP.ENABLED",
    "INPUT.CROP.": "INPUT.CROP.ENABLED",
    "TEST.AUG.": "TEST.AUG.ENABLED",
    "TEST.PRECISE_BN.": "TEST.PRECISE_BN.ENABLED",
    "TEST.KEEP_BEST": "TEST.EVAL_PERIOD",
    "MONITOR.": "MONITOR.PERIOD",
}


def validate(cfg: CfgNode) -> list[Proposal]:
    """Makes the checks that hold for every task, and raises ``InputError`` if one fails.

    Returns:
        The keys that nothing reads with this config, for ``resolve`` to refuse.
    """
    for key, choices in _CHOICES.items():
        require_one_of(key, get_value(cfg, key), choices)
    for key, least in _AT_LEAST.items():
        value = get_value(cfg, key)
        if value < least:
            raise InputError(f"{key} must be at least {least}, not {value}.")
    if cfg.MODEL.LOAD_PROPOSALS:
        raise InputError(
            "MODEL.LOAD_PROPOSALS is set, but gn-plugins' commands do not handle "
            "precomputed proposals."
        )
    if cfg.INPUT.STRETCH and not min(cfg.INPUT.MIN_SIZE_TEST, *cfg.INPUT.MIN_SIZE_TRAIN):
        raise InputError(
            "INPUT.STRETCH needs INPUT.MIN_SIZE_TRAIN and INPUT.MIN_SIZE_TEST above 0."
        )
    if cfg.TEST.BOTH_SHAPES and not cfg.INPUT.MIN_SIZE_TEST:
        raise InputError("TEST.BOTH_SHAPES needs INPUT.MIN_SIZE_TEST above 0.")
    if cfg.INPUT.TILE and cfg.INPUT.TILE < 32:
        raise InputError(f"A tile must be at least 32 pixels wide, not {cfg.INPUT.TILE}.")
    if len(cfg.SOLVER.BETAS) not in (0, 2):
        raise InputError("SOLVER.BETAS must be two numbers.")
    for key in ("MODEL.CLASSIFIER.DROPOUT", "DATASETS.HOLD_OUT"):
        if not 0 <= get_value(cfg, key) < 1:
            raise InputError(f"{key} must be at least 0 and below 1.")
    if any(earlier >= later for earlier, later in pairwise((0, *cfg.SOLVER.STEPS))):
        raise InputError(f"SOLVER.STEPS must be rising steps above 0, not {cfg.SOLVER.STEPS}.")
    if cfg.INPUT.MIN_SIZE_TRAIN_SAMPLING == "range" and len(cfg.INPUT.MIN_SIZE_TRAIN) != 2:
        raise InputError(
            'With MIN_SIZE_TRAIN_SAMPLING "range", INPUT.MIN_SIZE_TRAIN must be two sizes.'
        )
    std = cfg.MODEL.PIXEL_STD
    if len(cfg.MODEL.PIXEL_MEAN) != 3 or len(std) != 3 or min(std) <= 0:
        raise InputError(
            "MODEL.PIXEL_MEAN and MODEL.PIXEL_STD must each be three numbers, the latter above 0."
        )
    _check_lists(cfg)
    _check_newer_keys(cfg)
    require_registered(cfg, "MODEL.META_ARCHITECTURE", modeling.META_ARCH_REGISTRY)
    require_registered(cfg, "MODEL.BACKBONE.NAME", modeling.BACKBONE_REGISTRY)
    return _unread_keys(cfg)


def require_known_builders(cfg: CfgNode) -> None:
    """Refuses a schedule or a sampler that only a user's own trainer could build."""
    schedules = ("WarmupMultiStepLR", "WarmupCosineLR", "WarmupStepWithFixedGammaLR")
    require_one_of("SOLVER.LR_SCHEDULER_NAME", cfg.SOLVER.LR_SCHEDULER_NAME, schedules)
    require_known_sampler(cfg)


def require_known_sampler(cfg: CfgNode) -> None:
    samplers = ("TrainingSampler", "RepeatFactorTrainingSampler")
    require_one_of("DATALOADER.SAMPLER_TRAIN", cfg.DATALOADER.SAMPLER_TRAIN, samplers)


def require_effect(cfg: CfgNode, given: Values) -> None:
    """Refuses a new run's setting that does nothing without another.

    Args:
        cfg: The run's config.
        given: The values from the command line. A file may have inherited such a value.
    """
    needs = {key: _NEEDS[start] for key in given for start in _NEEDS if key.startswith(start)}
    if cfg.DATALOADER.SAMPLER_TRAIN == "RepeatFactorTrainingSampler":
        needs["DATALOADER.SAMPLER_TRAIN"] = "DATALOADER.REPEAT_THRESHOLD"
    for key, needed in needs.items():
        value = get_value(cfg, key)
        if value and not get_value(cfg, needed) and needed not in given:
            raise InputError(f"{key} {value} has no effect without {needed}. Set that too.")


def ignored_by(reader: str, *prefixes: str) -> Proposal:
    """Returns the proposal that the user leaves some keys alone.

    Args:
        reader: What would ignore the keys, for the message.
        prefixes: How the keys start.
    """
    defaults = flatten(default_config())
    values = {key: value for key, value in defaults.items() if key.startswith(prefixes)}
    return Proposal(Rule.IGNORED, values, reader)


def _unread_keys(cfg: CfgNode) -> list[Proposal]:
    """Keys of a part that is not built are passed over, as in detectron2."""
    proposals = [ignored_by("gn-plugins", "VERSION", "GLOBAL.", "DATASETS.PROPOSAL_FILES_")]
    if cfg.MODEL.BACKBONE.NAME in OURS_FOR_STOCK:
        proposals.append(ignored_by(cfg.MODEL.BACKBONE.NAME, "MODEL.RESNETS.ZERO_LAST_GAMMA"))
    if cfg.SOLVER.OPTIMIZER == "SGD":
        proposals.append(ignored_by("SGD", "SOLVER.BETAS"))
    else:  # A file may have inherited it.
        proposals.append(Proposal(Rule.DERIVED, {"SOLVER.NESTEROV": False}, cfg.SOLVER.OPTIMIZER))
    if cfg.DATALOADER.SAMPLER_TRAIN == "TrainingSampler":
        reader = "DATALOADER.SAMPLER_TRAIN TrainingSampler"
        proposals.append(ignored_by(reader, "DATALOADER.REPEAT_"))
    return proposals


def _check_lists(cfg: CfgNode) -> None:
    match cfg.INPUT.VALUE_RANGE:
        case []:
            pass
        case [int() | float() as low, int() | float() as high] if -math.inf < low < high < math.inf:
            pass
        case _:
            raise InputError(
                "INPUT.VALUE_RANGE must be the value of black and a higher one, as in 0,4095."
            )
    for entry in cfg.TEST.EXPECTED_RESULTS:
        match entry:
            case [str(), str(), int() | float(), int() | float()]:
                pass
            case _:
                raise InputError(
                    "TEST.EXPECTED_RESULTS must be a list of entries such as "
                    '["bbox", "AP", 38.5, 0.2].'
                )


def _check_newer_keys(cfg: CfgNode) -> None:
    """detectron2 has these since 0.6."""
    if (
        cfg.SOLVER.LR_SCHEDULER_NAME == "WarmupStepWithFixedGammaLR"
        and "NUM_DECAYS" not in cfg.SOLVER
    ):
        raise InputError(
            "detectron2 0.6 has no WarmupStepWithFixedGammaLR. To drop the rate at "
            "SOLVER.STEPS, add: SOLVER.LR_SCHEDULER_NAME WarmupMultiStepLR"
        )
    require_one_of(
        "FLOAT32_PRECISION", cfg.get("FLOAT32_PRECISION", ""), ("", "highest", "high", "medium")
    )
    if cfg.MODEL.ROI_BOX_HEAD.get("USE_FED_LOSS"):
        raise InputError(
            "MODEL.ROI_BOX_HEAD.USE_FED_LOSS is set, but gn-plugins' commands do not handle it."
        )


def require_unset(cfg: CfgNode, neutral: Mapping[str, object], model: str) -> None:
    """Raises ``InputError`` if a key that ``model`` ignores differs from its ``neutral`` value."""
    for key, value in neutral.items():
        if get_value(cfg, key) != value:
            raise InputError(f"{key} would be ignored by {model}. Set it to {value!r}.")


def require_registered(cfg: CfgNode, key: str, registry: Registry) -> None:
    """Raises ``InputError`` unless the value of ``key`` is a name in ``registry``."""
    require_one_of(key, get_value(cfg, key), dict(registry), f" {IMPORT_HINT}")
