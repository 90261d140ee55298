"""The keys that we add to detectron2's config. docs/reference/config.md explains each."""

from collections.abc import Mapping
from functools import reduce
from operator import getitem
from typing import Any

from detectron2.config import CfgNode, get_cfg

from ..modeling.backbones.mlp import MLP_DEFAULTS  # Importing the package registers the builders.
from ..modeling.norm_settings import GN_DEFAULTS, RENORM_DEFAULTS, VGG_DEFAULTS

# Config values by dotted key, such as SOLVER.BASE_LR.
Values = dict[str, Any]


def add_gn_config(cfg: CfgNode) -> None:
    """Adds the plugin's keys to a detectron2 config, and registers its models.

    A second call does nothing.
    """
    if "GN" in cfg.MODEL:
        return
    cfg.MODEL.GN = CfgNode(dict(GN_DEFAULTS))
    cfg.MODEL.GN.RECOMPUTE = "cheap"
    cfg.MODEL.GN.CHANNELS_LAST = True
    cfg.MODEL.GN.BATCHING = "auto"
    cfg.MODEL.GN.COMPILE = False
    cfg.MODEL.GN.REGROUP = True
    cfg.MODEL.BN = CfgNode({"BATCH": 0, **RENORM_DEFAULTS})
    cfg.MODEL.WEIGHT_STANDARDIZATION = False
    cfg.MODEL.VGG = CfgNode(dict(VGG_DEFAULTS))
    cfg.MODEL.RESNETS.ZERO_LAST_GAMMA = False
    cfg.MODEL.ROI_HEADS.JITTERED_BOXES = 0
    cfg.MODEL.ROI_HEADS.IOU_SCORES = False
    cfg.MODEL.ROI_MASK_HEAD.MSRA_PREDICTOR = False
    cfg.MODEL.ROI_KEYPOINT_HEAD.NORM = ""
    cfg.MODEL.TIMM = CfgNode({"NAME": "", "PRETRAINED": True, "FREEZE_BN": True})
    cfg.MODEL.I3D = CfgNode({"STEM_TIME_STRIDE": 2, "SLOW": False, "MOTION_GAIN": 0.0})
    cfg.MODEL.PYTHON_CONFIG = ""
    cfg.MODEL.CLASSIFIER = CfgNode(
        {"NUM_CLASSES": 1000, "DROPOUT": 0.0, "INIT": "default", "LOSS": "log"}
    )
    cfg.MODEL.MLP = CfgNode(dict(MLP_DEFAULTS))
    # These are filled in from the training data.
    cfg.MODEL.CLASS_NAMES = []
    cfg.MODEL.CATEGORY_IDS = []
    cfg.MODEL.KEYPOINT_NAMES = []
    cfg.INPUT.TRAINED_SIDE = 0
    # A run's config.yaml states its format, and the weights that the run began and ended with.
    cfg.FORMAT_VERSION = 0
    cfg.MODEL.INITIAL_WEIGHTS = ""
    cfg.MODEL.TRAINED_WEIGHTS = ""
    # That of the published weights from which the model derives.
    cfg.MODEL.LICENCE = ""

    cfg.INPUT.CROP_SIZE = 224
    cfg.INPUT.COLOR_JITTER = 0.0
    cfg.INPUT.SCALE_JITTER = 0.0
    cfg.INPUT.STRETCH = False
    cfg.INPUT.TILE = 0
    cfg.INPUT.PCA_LIGHTING = 0.0
    cfg.INPUT.SMALL_IMAGES = False
    cfg.INPUT.VALUE_RANGE = []
    cfg.INPUT.AUGMENTATIONS = []
    cfg.INPUT.VIDEO = CfgNode({"NUM_FRAMES": 32, "STRIDE": 2, "FPS": 0.0})
    cfg.TEST.BOTH_SHAPES = False
    cfg.TEST.MIXED_PRECISION = True
    cfg.TEST.NUM_CLIPS = 10
    cfg.TEST.NUM_CROPS = 1
    cfg.TEST.MEDIAN_EPOCHS = 0
    cfg.TEST.KEEP_BEST = False
    cfg.HOOKS = []
    cfg.MONITOR = CfgNode({"PERIOD": 0, "PROBE_SIZE": 0})

    cfg.DATASETS.ROOT = ""
    cfg.DATASETS.HOLD_OUT = 0.0
    cfg.DATASETS.HOLD_OUT_GROUPS = False
    cfg.DATALOADER.CACHE_GB = 10.0
    cfg.DATALOADER.SKIP_BAD = False
    cfg.DATALOADER.MAX_BAD_SHARE = 0.1

    cfg.SOLVER.OPTIMIZER = "SGD"
    cfg.SOLVER.BETAS = []
    cfg.SOLVER.BACKBONE_LR_FACTOR = 1.0
    cfg.SOLVER.MICRO_BATCH = 0
    cfg.SOLVER.KEEP_CHECKPOINTS = 3
    cfg.SOLVER.AMP.DTYPE = "auto"


def key_defaults() -> CfgNode:
    """Returns detectron2's keys and ours at their defaults, without any that the user has added."""
    cfg = get_cfg()
    add_gn_config(cfg)
    return cfg


def get_value(cfg: CfgNode, key: str) -> Any:
    """Returns the value of a dotted key such as ``SOLVER.BASE_LR``."""
    return reduce(getitem, key.split("."), cfg)


def set_value(cfg: CfgNode, key: str, value: Any) -> None:
    *parents, name = key.split(".")
    reduce(getitem, parents, cfg)[name] = value


def changed(cfg: CfgNode, values: Mapping[str, Any]) -> CfgNode:
    """Returns a copy of ``cfg`` with these values. It is frozen if ``cfg`` is."""
    copy = cfg.clone()
    for key, value in values.items():
        set_value(copy, key, value)
    return copy


def flatten(tree: Mapping[Any, Any], prefix: str = "") -> Values:
    """Returns every value of a nested config by its dotted key."""
    flat = {}
    for name, value in tree.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{name}."))
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def differing(cfg: CfgNode, values: Values) -> Values:
    """Returns those of ``values`` for whose keys ``cfg`` has another value."""
    return {
        key: values[key]
        for key, own in flatten(cfg).items()
        if as_lists(values.get(key, own)) != as_lists(own)
    }


def as_lists(value: Any) -> Any:
    """Returns ``value`` with its tuples as lists, so that it equals a saved copy of itself."""
    return [as_lists(item) for item in value] if isinstance(value, list | tuple) else value
