"""Refuses our keys under a trainer or a predictor that would ignore them.

There only the model is ours, so it does the refusing. Our optimizer and our loaders tell it which
keys they serve.
"""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from detectron2.config import CfgNode
from torch import nn
from torch.utils.hooks import RemovableHandle

from ..errors import InputError
from ..modeling.builders import OURS_FOR_STOCK, parts_of
from .keys import differing, get_value
from .load import default_config

OPTIMIZER_KEYS = ("SOLVER.OPTIMIZER", "SOLVER.BETAS", "SOLVER.BACKBONE_LR_FACTOR")
_GROUP_KEYS = (
    "MODEL.GN.NUM_GROUPS",
    "MODEL.GN.CHANNELS_PER_GROUP",
    "MODEL.GN.EPS",
    "MODEL.WEIGHT_STANDARDIZATION",
)
_PIXEL_KEYS = ("INPUT.STRETCH", "INPUT.TILE", "INPUT.VALUE_RANGE")
_VIEW_KEYS = (
    "INPUT.CROP_SIZE",
    "INPUT.SMALL_IMAGES",
    "INPUT.VIDEO.NUM_FRAMES",
    "INPUT.VIDEO.STRIDE",
    "INPUT.VIDEO.FPS",
)
LOADER_KEYS = (
    *_PIXEL_KEYS,
    "INPUT.COLOR_JITTER",
    "INPUT.SCALE_JITTER",
    "INPUT.PCA_LIGHTING",
    "INPUT.AUGMENTATIONS",
    "DATASETS.HOLD_OUT",
    "DATASETS.ROOT",
)
_TRAINER_KEYS = (
    "HOOKS",
    "MONITOR.PERIOD",
    "TEST.KEEP_BEST",
    "TEST.MEDIAN_EPOCHS",
    "SOLVER.AMP.DTYPE",
)
TEST_KEYS = (*_PIXEL_KEYS, *_VIEW_KEYS, "TEST.BOTH_SHAPES", "TEST.NUM_CLIPS", "TEST.NUM_CROPS")


def refuse_unserved(cfg: CfgNode, keys: Iterable[str], needed: str) -> None:
    """Raises ``InputError`` if one of these keys is set, since only ``needed`` would obey it."""
    defaults = default_config()
    unset = differing(cfg, {key: get_value(defaults, key) for key in keys})
    if unset:
        options = [*chain(*unset.items())]
        raise InputError(
            f"The config sets {', '.join(unset)}, and this needs {needed}. To go without, add this "
            f"before the model is built: cfg.merge_from_list({options})"
        )


def serve(model: nn.Module, keys: Iterable[str]) -> None:
    """Tells a model that these keys are obeyed."""
    module: Any
    for module in model.modules():
        if hasattr(module, "key_guard"):
            module.key_guard.served.update(keys)


class KeyGuard:
    """A backbone's forward pre-hook. It speaks up once a loader or an optimizer is at work.

    A single pass over inputs that were made by hand is no run, and is left alone.
    """

    def __init__(self, cfg: CfgNode) -> None:
        self.cfg = cfg
        # Until ``regroup`` has given them our GN.
        self.has_foreign_heads = cfg.MODEL.GN.REGROUP and any(
            part.norm == "GN" and part.builder not in OURS_FOR_STOCK.values()
            for part in parts_of(cfg)
            if part.builder_key != "MODEL.BACKBONE.NAME"
        )
        self.hooks: list[RemovableHandle] = []
        self.served: set[str] = set()
        self.samples: Sequence[dict] = ()
        self._first_seen: list[tuple[nn.Parameter, int]] | None = None
        self._checked: set[bool] = set()

    def note_samples(self, _: nn.Module, inputs: tuple) -> None:
        """The whole model's forward pre-hook."""
        self.samples = inputs[0] if inputs else ()

    def __call__(self, backbone: nn.Module, _: Any) -> None:
        samples, self.samples = self.samples, ()
        if backbone.training in self._checked:
            return
        if self.has_foreign_heads:
            needed = "gn_plugins.Trainer.build_model, or a meta-architecture that derives from ours"
            refuse_unserved(self.cfg, _GROUP_KEYS, needed)
            self.has_foreign_heads = False  # 32 plain groups are then what the config asks for.
        # detectron2's mapper and predictor give the image's size, and our loader the failures.
        sample = samples[0] if samples else {}
        is_loaded = "height" in sample or "failed" in sample
        if backbone.training and (is_loaded or self._was_updated(backbone)):
            self._check_training(samples)
        elif is_loaded:
            needed = "gn_plugins.Trainer.test or gn_plugins.load"
            refuse_unserved(self.cfg, {*TEST_KEYS} - self.served, needed)
        else:
            return
        self._checked.add(backbone.training)

    def _check_training(self, samples: Sequence[dict]) -> None:
        keys = [key for key in OPTIMIZER_KEYS if key not in self.served] + [*_TRAINER_KEYS]
        if not samples or "failed" not in samples[0]:
            keys += [*LOADER_KEYS, *_VIEW_KEYS]
        if len(samples) > self.cfg.SOLVER.MICRO_BATCH:
            keys.append("SOLVER.MICRO_BATCH")
        needed = (
            "gn_plugins.Trainer. For the optimizer alone, your trainer may set "
            "build_optimizer = staticmethod(gn_plugins.build_optimizer)"
        )
        refuse_unserved(self.cfg, keys, needed)

    def _was_updated(self, backbone: nn.Module) -> bool:
        if self._first_seen is None:  # Going through the parameters is too slow for every pass.
            trained = [own for own in backbone.parameters() if own.requires_grad]
            self._first_seen = [(own, own._version) for own in trained[-1:]]
        return any(own._version != version for own, version in self._first_seen)
