"""What the user asked for, and the config that follows from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from detectron2.config import CfgNode

from ..config import load_config, validate
from ..config.load import COMMAND_LINE
from ..config.run_config import prepare_for_training
from ..data.sources import locate
from .devices import choose_device


@dataclass(frozen=True)
class Request:
    config: str
    options: Sequence[str] = ()
    train: str | None = None
    val: str | None = None
    root: str | None = None
    out: str | None = None
    weights: str | None = None
    epochs: float | None = None
    resume: bool = False
    skip_bad: bool = False


def configure(request: Request, training: bool = False) -> tuple[CfgNode, dict[str, str]]:
    """The checked config with the request's flags applied, and where the user set each key."""
    cfg, explicit = load_config(request.config, request.options)
    if request.train is not None:
        cfg.DATASETS.TRAIN = (locate(request.train),)
        if explicit.get("DATASETS.TEST") != COMMAND_LINE:
            cfg.DATASETS.TEST = ()  # The config's validation set belongs to the config's training set.
    if request.val is not None:
        cfg.DATASETS.TEST = (locate(request.val),)
    if cfg.DATASETS.HOLD_OUT and not cfg.DATASETS.TEST:
        cfg.DATASETS.TEST = cfg.DATASETS.TRAIN
    if request.root is not None:
        cfg.DATASETS.ROOT = str(Path(request.root).expanduser().absolute())
    if request.weights is not None:
        cfg.MODEL.WEIGHTS = request.weights
        explicit["MODEL.WEIGHTS"] = COMMAND_LINE
    if training:
        prepare_for_training(cfg, explicit, request.resume, other_data=request.train is not None)
    if request.out is not None:
        cfg.OUTPUT_DIR = request.out
    cfg.DATALOADER.SKIP_BAD |= request.skip_bad
    validate(cfg, explicit)
    if cfg.MODEL.META_ARCHITECTURE == "GeneralizedRCNN":
        cfg.MODEL.GN.IGNORE_PADDING = False  # So that the run's config says what is done.
    choose_device(cfg, explicit, training)
    return cfg, explicit
