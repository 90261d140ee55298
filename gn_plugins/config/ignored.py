"""Refuses keys that the user changed and that the configured model would not read."""

from collections.abc import Iterator, Mapping

from detectron2.config import CfgNode, get_cfg

from ..errors import InputError
from ..modeling.i3d import takes_clips
from .keys import add_gn_config, as_lists, flatten, get_value
from .load import COMMAND_LINE
from .run_config import lies_in_a_run, runs_config

# Each is a key, or the start of several. Keys of a part that is not built are passed over, as in detectron2.
_OF_DETECTORS = ("MODEL.MASK_ON", "INPUT.CROP.", "INPUT.MAX_SIZE_", "VIS_PERIOD")
_NOT_IN_I3D = (
    *("INPUT.COLOR_JITTER", "INPUT.PCA_LIGHTING", "INPUT.VALUE_RANGE"),
    *(f"MODEL.RESNETS.{name}" for name in ("NUM_GROUPS", "RES5_", "DEFORM_")),
)
_OF_OUR_BUILDERS = (
    *("MODEL.GN.NUM_GROUPS", "MODEL.GN.CHANNELS_PER_GROUP", "MODEL.GN.EPS", "MODEL.BN."),
    *("MODEL.WEIGHT_STANDARDIZATION", "MODEL.RESNETS.ZERO_LAST_GAMMA"),
)


def refuse_ignored_keys(cfg: CfgNode, explicit: Mapping[str, str]) -> None:
    usual = get_cfg()
    add_gn_config(usual)
    defaults, of_a_run = flatten(usual), runs_config(explicit)
    exempt = of_a_run if of_a_run and lies_in_a_run(of_a_run) else None  # A run must always open.
    for reader, unread in _unread_keys(cfg, explicit):
        for key, source in explicit.items():
            if (
                key.startswith(unread)
                and source != exempt
                and as_lists(get_value(cfg, key)) != as_lists(defaults[key])
            ):
                raise InputError(f"{key} would be ignored by {reader}. Set it to {defaults[key]!r}.")


def _unread_keys(cfg: CfgNode, explicit: Mapping[str, str]) -> Iterator[tuple[str, tuple[str, ...]]]:
    backbone = cfg.MODEL.BACKBONE.NAME
    yield "gn-plugins", ("VERSION", "GLOBAL.", "DATASETS.PROPOSAL_FILES_")
    if cfg.MODEL.META_ARCHITECTURE != "Classifier":
        yield "a detector", ("INPUT.CROP_SIZE", "INPUT.PCA_LIGHTING")
    elif takes_clips(cfg):
        yield "a video model", _OF_DETECTORS + _NOT_IN_I3D
        resnet = cfg.MODEL.RESNETS
        for name, factor in (("WIDTH_PER_GROUP", 1), ("RES2_OUT_CHANNELS", 4)):
            if resnet[name] != factor * resnet.STEM_OUT_CHANNELS:
                yield "I3D, whose widths follow MODEL.RESNETS.STEM_OUT_CHANNELS", (f"MODEL.RESNETS.{name}",)
    else:
        yield "an image classifier", (*_OF_DETECTORS, "INPUT.MIN_SIZE_TRAIN")
    if backbone == "build_retinanet_resnet_fpn_backbone":
        yield backbone, _OF_OUR_BUILDERS
    elif backbone in ("build_resnet_backbone", "build_resnet_fpn_backbone"):
        yield backbone, ("MODEL.RESNETS.ZERO_LAST_GAMMA",) * (cfg.MODEL.RESNETS.NORM != "GN")
    if cfg.SOLVER.OPTIMIZER != "SGD" and explicit.get("SOLVER.NESTEROV") == COMMAND_LINE:  # Files inherit it.
        yield cfg.SOLVER.OPTIMIZER, ("SOLVER.NESTEROV",)
    if cfg.DATALOADER.SAMPLER_TRAIN == "TrainingSampler":
        yield "DATALOADER.SAMPLER_TRAIN TrainingSampler", ("DATALOADER.REPEAT_",)
