"""What each study compares, and what the papers report for it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from detectron2.config import CfgNode
from matplotlib.figure import Figure

from ..config import Values
from ..errors import InputError
from ..modeling.norm_settings import GN_DEFAULTS, RENORM_DEFAULTS, backbone_norm_key
from . import monitors

_BATCH = 32
_NORM_KEYS = ("MODEL.RESNETS.NORM", "MODEL.BN.BATCH")
_GN_TABLE_1 = {"BN": 23.6, "LN": 25.3, "IN": 28.4, "GN": 24.1, "BR": None, "WN": 28.2, "": None}
# For each norm, its published errors by the number of samples that share statistics.
_ErrorsBySize = dict[str, dict[int, float | None]]
_GN_TABLE_2: _ErrorsBySize = {
    "BN": {32: 23.6, 8: 24.8, 4: 27.3, 2: 34.7},
    "BR": {32: None, 8: None, 4: 26.3, 2: None},
    "GN": {32: 24.1, 8: 24.0, 4: 24.2, 2: 24.1},
    "GN+WS": dict.fromkeys([32, 8, 4, 2]),
}
_GN_TABLE_8: _ErrorsBySize = {"BN": {8: 26.7, 4: 27.9, 2: None}, "GN": {8: 27.0, 4: 27.2, 2: None}}
_GN_TABLE_3 = {64: 24.6, 32: 24.1, 16: 24.6, 8: 24.4, 4: 24.6, 2: 24.7, 1: 25.3}
_VGG_ERRORS = {"": None, "BN": 28.0, "GN": 27.6}
# Each row's activation, initialisation, factor of the learning rate, and published errors.
# benchmarks/tune_study.py chose the factors on MNIST.
_GLOROT_TABLE_1 = {
    "Softsign": ("softsign", "standard", 1, {"Shapeset": 16.27, "MNIST": 1.64}),
    "Softsign N": ("softsign", "normalized", 3, {"Shapeset": 16.06, "MNIST": 1.72}),
    "Tanh": ("tanh", "standard", 3, {"Shapeset": 27.15, "MNIST": 1.76}),
    "Tanh N": ("tanh", "normalized", 3, {"Shapeset": 15.60, "MNIST": 1.64}),
    "Sigmoid": ("sigmoid", "standard", 10, {"Shapeset": 82.61, "MNIST": 2.21}),
}
# Of the config's learning rate. benchmarks/tune_study.py chose them on CIFAR-10 and on video.
_RATE_FACTORS = {"BN": 3, "BR": 3, "GN+WS": 3}


@dataclass(frozen=True)
class Arm:
    """One row of a study's table, which is run once for each seed.

    Attributes:
        place: its tick on the plot's x axis.
        settings: its changes to the study's config.
        published: the top-1 error in percent that the paper reports for it, if any.
        series: arms with the same series are joined by a line.
        shared_run: arms with the same settings name one run here, which is trained once.
    """

    place: str
    settings: Values
    published: float | None
    series: str = ""
    shared_run: str = ""

    @property
    def name(self) -> str:
        return f"{self.series} {self.place}".strip()


@dataclass(frozen=True)
class Study:
    """One of the papers' comparisons.

    Attributes:
        config: the shipped config that all arms start from.
        axis: the label of the plot's x axis.
        varies: the keys that the arms set, and the user may not.
        arms: returns the arms for a config.
        source: returns where the published figures for a config come from.
        monitored: draws monitors.png from the layers' monitors, if the study has that plot.
    """

    config: str
    axis: str
    varies: tuple[str, ...]
    arms: Callable[[CfgNode], list[Arm]]
    source: Callable[[CfgNode], str]
    monitored: Callable[[monitors.ProbesByArm], Figure] | None = None


def _with_norm(cfg: CfgNode, norm: str, batch: int = _BATCH) -> Values:
    """Resets the other norms' settings too, or they would be refused as ignored."""
    settings: Values = {
        backbone_norm_key(cfg): norm,
        "MODEL.BN.BATCH": batch if norm in ("BN", "BR") else 0,
    }
    if norm != "GN":
        unused = ["NUM_GROUPS", "CHANNELS_PER_GROUP"]
        if norm not in ("LN", "IN"):
            unused.append("EPS")
        settings |= {f"MODEL.GN.{key}": GN_DEFAULTS[key] for key in unused}
    if norm != "BR":
        settings |= {f"MODEL.BN.{key}": value for key, value in RENORM_DEFAULTS.items()}
    return settings


def _batch_size_arms(cfg: CfgNode, table: _ErrorsBySize) -> list[Arm]:
    largest = max(table["BN"])
    if cfg.SOLVER.IMS_PER_BATCH % largest:
        raise InputError(f"SOLVER.IMS_PER_BATCH must be a multiple of {largest} in this study.")
    arms = []
    for series, errors in table.items():
        norm = series.removesuffix("+WS")
        # GN's statistics are each sample's own, so one run serves every size.
        shared_run = series if norm == "GN" else ""
        for batch, error in errors.items():
            settings = _with_norm(cfg, norm, batch)
            settings["SOLVER.BASE_LR"] = cfg.SOLVER.BASE_LR * _RATE_FACTORS.get(series, 1)
            if norm != series:
                settings["MODEL.WEIGHT_STANDARDIZATION"] = True
            arms.append(Arm(str(batch), settings, error, series, shared_run))
    return arms


def _norm_arms(cfg: CfgNode, errors: Mapping[str, float | None]) -> list[Arm]:
    return [Arm(norm or "none", _with_norm(cfg, norm), error) for norm, error in errors.items()]


def _group_arms(cfg: CfgNode) -> list[Arm]:
    widths = (cfg.MODEL.RESNETS.STEM_OUT_CHANNELS, cfg.MODEL.RESNETS.RES2_OUT_CHANNELS)
    return [
        Arm(str(groups), {"MODEL.GN.NUM_GROUPS": groups}, error, "GN")
        for groups, error in _GN_TABLE_3.items()
        if not any(width % groups for width in widths)
    ]


def _glorot_data(cfg: CfgNode) -> str:
    return "MNIST" if "mnist" in Path(cfg.DATASETS.TRAIN[0]).name.lower() else "Shapeset"


def _init_arms(cfg: CfgNode) -> list[Arm]:
    return [
        Arm(
            name,
            {
                "MODEL.MLP.ACTIVATION": activation,
                "MODEL.CLASSIFIER.INIT": init,
                "SOLVER.BASE_LR": cfg.SOLVER.BASE_LR * rate_factor,
            },
            errors[_glorot_data(cfg)],
        )
        for name, (activation, init, rate_factor, errors) in _GLOROT_TABLE_1.items()
    ]


STUDIES = {
    "batch-size": Study(
        "study/batch_size.yaml",
        "images that share statistics",
        _NORM_KEYS,
        lambda cfg: _batch_size_arms(cfg, _GN_TABLE_2),
        lambda _: "ResNet-50 on ImageNet (Wu & He, Table 2)",
    ),
    "clips": Study(
        "study/i3d.yaml",
        "clips that share statistics",
        _NORM_KEYS,
        lambda cfg: _batch_size_arms(cfg, _GN_TABLE_8),
        lambda _: "I3D on Kinetics (Wu & He, Table 8)",
    ),
    "norms": Study(
        "study/resnet.yaml",
        "norm",
        _NORM_KEYS,
        lambda cfg: _norm_arms(cfg, _GN_TABLE_1),
        lambda _: "ResNet-50 on ImageNet (Wu & He, Table 1)",
    ),
    "groups": Study(
        "study/resnet.yaml",
        "groups",
        ("MODEL.RESNETS.NORM", "MODEL.GN.NUM_GROUPS", "MODEL.GN.CHANNELS_PER_GROUP"),
        _group_arms,
        lambda _: "ResNet-50 on ImageNet (Wu & He, Table 3)",
    ),
    "features": Study(
        "study/vgg.yaml",
        "norm",
        ("MODEL.VGG.NORM", "MODEL.BN.BATCH"),
        lambda cfg: _norm_arms(cfg, _VGG_ERRORS),
        lambda _: "VGG-16 on ImageNet (tensorpack's examples)",
        monitors.plot_features,
    ),
    "init": Study(
        "study/mlp.yaml",
        "net",
        ("MODEL.MLP.ACTIVATION", "MODEL.CLASSIFIER.INIT"),
        _init_arms,
        lambda cfg: f"{_glorot_data(cfg)} (Glorot & Bengio, Table 1)",
        monitors.plot_init,
    ),
}
