"""Refuses settings that are out of range or that gn-plugins would not honour."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from types import MappingProxyType

from detectron2 import modeling
from detectron2.config import CfgNode

from ..errors import InputError
from ..layers.init import INITIALIZATIONS
from ..modeling.batching import BATCHING_MODES
from ..modeling.classifier import LOSSES
from ..modeling.economy import RECOMPUTE_LEVELS
from ..modeling.i3d import takes_clips
from ..modeling.mlp import ACTIVATIONS, MLP_DEFAULTS, takes_vectors
from ..modeling.norm_settings import check_norm_settings
from .ignored import refuse_ignored_keys
from .keys import get_value

_CHOICES = {
    "MODEL.META_ARCHITECTURE": ("GNGeneralizedRCNN", "GeneralizedRCNN", "Classifier"),
    "INPUT.FORMAT": ("BGR", "RGB"),
    "INPUT.RANDOM_FLIP": ("horizontal", "vertical", "none"),
    "INPUT.MIN_SIZE_TRAIN_SAMPLING": ("choice", "range"),
    "DATALOADER.SAMPLER_TRAIN": ("TrainingSampler", "RepeatFactorTrainingSampler"),
    "INPUT.MASK_FORMAT": ("polygon", "bitmask"),
    "INPUT.CROP.TYPE": ("relative_range", "relative", "absolute", "absolute_range"),
    "SOLVER.LR_SCHEDULER_NAME": ("WarmupMultiStepLR", "WarmupCosineLR", "WarmupStepWithFixedGammaLR"),
    "SOLVER.WARMUP_METHOD": ("linear", "constant"),
    "SOLVER.CLIP_GRADIENTS.CLIP_TYPE": ("value", "norm"),
    "SOLVER.OPTIMIZER": ("SGD", "AdamW"),
    "SOLVER.AMP.DTYPE": ("auto", "bfloat16", "float16"),
    "TEST.NUM_CROPS": (1, 3),
    "MODEL.CLASSIFIER.INIT": ("default", *INITIALIZATIONS),
    "MODEL.CLASSIFIER.LOSS": tuple(LOSSES),
    "MODEL.MLP.ACTIVATION": tuple(ACTIVATIONS),
    "MODEL.GN.RECOMPUTE": RECOMPUTE_LEVELS,
    "MODEL.GN.BATCHING": BATCHING_MODES,
}
_AT_LEAST = {
    "SOLVER.BASE_LR": 0,
    "SOLVER.MICRO_BATCH": 0,
    "SOLVER.WARMUP_ITERS": 0,
    "SOLVER.CHECKPOINT_PERIOD": 1,
    "SOLVER.KEEP_CHECKPOINTS": 1,
    "DATALOADER.NUM_WORKERS": 0,
    "MODEL.BACKBONE.FREEZE_AT": 0,
    "INPUT.CROP_SIZE": 32,
    "INPUT.VIDEO.NUM_FRAMES": 8,
    "INPUT.VIDEO.STRIDE": 1,
    "INPUT.VIDEO.FPS": 0,
    "TEST.NUM_CLIPS": 1,
    "TEST.EVAL_PERIOD": 0,
    "TEST.MEDIAN_EPOCHS": 0,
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
_NO_COLOR_CHANGES = {"INPUT.COLOR_JITTER": 0, "INPUT.PCA_LIGHTING": 0}
_UNSUPPORTED = {
    "MODEL.KEYPOINT_ON": "keypoints",
    "MODEL.LOAD_PROPOSALS": "precomputed proposals",
    "TEST.AUG.ENABLED": "test-time augmentation",
}


def validate(cfg: CfgNode, explicit: Mapping[str, str] = MappingProxyType({})) -> None:
    """``explicit`` says where the user set each key."""
    for key, choices in _CHOICES.items():
        _require_one_of(cfg, key, choices)
    for key, least in _AT_LEAST.items():
        if get_value(cfg, key) < least:
            raise InputError(f"{key} must be at least {least}, not {get_value(cfg, key)}.")
    for key, feature in _UNSUPPORTED.items():
        if get_value(cfg, key):
            raise InputError(f"{key} is set, but gn-plugins' commands do not handle {feature}.")
    for key in ("MODEL.CLASSIFIER.DROPOUT", "DATASETS.HOLD_OUT"):
        if not 0 <= get_value(cfg, key) < 1:
            raise InputError(f"{key} must be at least 0 and below 1.")
    if any(earlier >= later for earlier, later in pairwise((0, *cfg.SOLVER.STEPS))):
        raise InputError(f"SOLVER.STEPS must be rising steps above 0, not {cfg.SOLVER.STEPS}.")
    if cfg.INPUT.MIN_SIZE_TRAIN_SAMPLING == "range" and len(cfg.INPUT.MIN_SIZE_TRAIN) != 2:
        raise InputError('With MIN_SIZE_TRAIN_SAMPLING "range", INPUT.MIN_SIZE_TRAIN must be two sizes.')
    if len(cfg.MODEL.PIXEL_MEAN) != 3 or len(cfg.MODEL.PIXEL_STD) != 3 or min(cfg.MODEL.PIXEL_STD) <= 0:
        raise InputError(
            "MODEL.PIXEL_MEAN and MODEL.PIXEL_STD must each be three numbers, the latter above 0."
        )
    _check_lists(cfg)
    _check_newer_keys(cfg)
    _check_video_sizes(cfg)
    _check_builders(cfg)
    _check_classifier_settings(cfg)
    stock = cfg.MODEL.META_ARCHITECTURE == "GeneralizedRCNN"
    if stock and cfg.MODEL.GN.IGNORE_PADDING and "MODEL.GN.IGNORE_PADDING" in explicit:
        raise InputError(
            "detectron2's GeneralizedRCNN would not follow MODEL.GN.IGNORE_PADDING. "
            "Set MODEL.META_ARCHITECTURE GNGeneralizedRCNN."
        )
    check_norm_settings(cfg)
    refuse_ignored_keys(cfg, explicit)


def _check_lists(cfg: CfgNode) -> None:
    match cfg.INPUT.VALUE_RANGE:
        case []:
            pass
        case [int() | float() as low, int() | float() as high] if -math.inf < low < high < math.inf:
            pass
        case _:
            raise InputError("INPUT.VALUE_RANGE must be the value of black and a higher one, as in 0,4095.")
    for entry in cfg.TEST.EXPECTED_RESULTS:
        match entry:
            case ["bbox" | "segm" | "classification", str(), int() | float(), int() | float()]:
                pass
            case _:
                raise InputError(
                    'TEST.EXPECTED_RESULTS must be a list of entries such as ["bbox", "AP", 38.5, 0.2].'
                )


def _check_newer_keys(cfg: CfgNode) -> None:
    """detectron2 has these since 0.6."""
    if cfg.SOLVER.LR_SCHEDULER_NAME == "WarmupStepWithFixedGammaLR" and "NUM_DECAYS" not in cfg.SOLVER:
        raise InputError(
            "detectron2 0.6 has no WarmupStepWithFixedGammaLR. To drop the rate at SOLVER.STEPS, add: "
            "SOLVER.LR_SCHEDULER_NAME WarmupMultiStepLR"
        )
    if "FLOAT32_PRECISION" in cfg:
        _require_one_of(cfg, "FLOAT32_PRECISION", ("", "highest", "high", "medium"))
    if cfg.MODEL.ROI_BOX_HEAD.get("USE_FED_LOSS"):
        raise InputError("MODEL.ROI_BOX_HEAD.USE_FED_LOSS is set, but gn-plugins' commands do not handle it.")


def _check_video_sizes(cfg: CfgNode) -> None:
    if takes_clips(cfg) and min(cfg.INPUT.MIN_SIZE_TRAIN) < cfg.INPUT.CROP_SIZE:
        raise InputError(
            f"INPUT.CROP_SIZE {cfg.INPUT.CROP_SIZE} does not fit in "
            f"INPUT.MIN_SIZE_TRAIN {cfg.INPUT.MIN_SIZE_TRAIN}."
        )


def _check_classifier_settings(cfg: CfgNode) -> None:
    classifier = cfg.MODEL.META_ARCHITECTURE == "Classifier"
    if not classifier:
        defaults = {
            "MODEL.CLASSIFIER.INIT": "default",
            "MODEL.CLASSIFIER.LOSS": "log",
            "DATASETS.HOLD_OUT": 0,
        }
        _require_unset(cfg, defaults, "a detector")
    if not classifier or takes_clips(cfg):
        _require_unset(cfg, {"INPUT.SMALL_IMAGES": False}, "detectors and video models")
    if cfg.INPUT.SMALL_IMAGES:
        _require_unset(cfg, _NO_COLOR_CHANGES, "a model with INPUT.SMALL_IMAGES")
    if not takes_vectors(cfg):
        defaults = {f"MODEL.MLP.{name}": value for name, value in MLP_DEFAULTS.items()}
        _require_unset(cfg, defaults, cfg.MODEL.BACKBONE.NAME)
        return
    if not classifier:
        raise InputError("build_mlp_backbone needs MODEL.META_ARCHITECTURE Classifier.")
    unused = {"MODEL.RESNETS.NORM": "", "MODEL.BACKBONE.FREEZE_AT": 0, "MODEL.WEIGHT_STANDARDIZATION": False}
    _require_unset(cfg, unused | _NO_COLOR_CHANGES | {"INPUT.RANDOM_FLIP": "none"}, "an MLP")
    if len(set(cfg.MODEL.PIXEL_MEAN)) > 1 or len(set(cfg.MODEL.PIXEL_STD)) > 1:
        raise InputError("For an MLP, MODEL.PIXEL_MEAN and MODEL.PIXEL_STD must each repeat one number.")


def _require_unset(cfg: CfgNode, neutral: Mapping[str, object], model: str) -> None:
    for key, value in neutral.items():
        if get_value(cfg, key) != value:
            raise InputError(f"{key} would be ignored by {model}. Set it to {value!r}.")


def _check_builders(cfg: CfgNode) -> None:
    registries = {"MODEL.BACKBONE.NAME": modeling.BACKBONE_REGISTRY}
    if cfg.MODEL.META_ARCHITECTURE != "Classifier":
        registries["MODEL.ROI_HEADS.NAME"] = modeling.ROI_HEADS_REGISTRY
        registries["MODEL.ROI_MASK_HEAD.NAME"] = modeling.ROI_MASK_HEAD_REGISTRY
        if "Res5" not in cfg.MODEL.ROI_HEADS.NAME:
            registries["MODEL.ROI_BOX_HEAD.NAME"] = modeling.ROI_BOX_HEAD_REGISTRY
    for key, registry in registries.items():
        _require_one_of(cfg, key, [name for name, _ in registry])


def _require_one_of(cfg: CfgNode, key: str, choices: Sequence[object]) -> None:
    if get_value(cfg, key) not in choices:
        raise InputError(f"{key} is {get_value(cfg, key)!r}; use one of {', '.join(map(str, choices))}.")
