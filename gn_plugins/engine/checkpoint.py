"""What a checkpoint and a run's config hold, and the migrations from each released format.

Format 2 added weight standardization and WN. Format 3 added the range of deep images, the training
files and the config, and named the plugin's builders in a run's config. Format 4 knows a file by
all its bytes, and stores the share of its --minutes that a run has used.
"""

from dataclasses import dataclass, field, fields, replace
from pathlib import Path

import torch
from detectron2.config import CfgNode
from detectron2.modeling import GeneralizedRCNN
from torch import Tensor

from ..config import Values, changed, differing, flatten
from ..config.keys import key_defaults
from ..data.records import Json
from ..data.training_files import TrainingFiles
from ..data.value_range import FULL_RANGE
from ..errors import InputError
from ..modeling import GNGeneralizedRCNN
from ..modeling.builders import (
    IOU_SCORES,
    JITTERED_BOXES,
    META_ARCH,
    OURS_FOR_STOCK,
    inapplicable_settings,
    is_a,
    parts_of,
    with_our_builders,
)
from ..modeling.norm_settings import GN_DEFAULTS
from ..weights.contents import Weights
from ..weights.fetch import fetch
from ..weights.provenance import FORMAT_VERSION, require_known_version
from ..weights.read import read_tensor_file, weights_in

StateDict = dict[str, Tensor]
# By kind and name, as in results.json.
Scores = dict[str, dict[str, float]]


@dataclass
class Pace:
    """How fast a run goes, and with --minutes how far it has come.

    Attributes:
        step: The seconds that a training step takes.
        validation: The seconds that a validation takes.
        left: The seconds that are left of --minutes.
        progress: The share of the time for training that is used, which is also the share of the
            schedule that is done.
    """

    step: float
    validation: float
    left: float = 0
    progress: float = 0

    def steps_left(self) -> int:
        """Returns how many steps fit before the final validation."""
        return max(int((self.left - self.validation) / self.step), 0)


@dataclass
class TrainerState:
    """All that a resumed run needs beside the model.

    Attributes:
        steps_done: The number of optimizer steps so far.
        settings: The run's config by dotted key.
        optimizer: The optimizer's state for each parameter, by its position in the model.
        scaler: The state of the fp16 loss scaler.
        failed: The name of each training file that was unreadable, and the reason.
        epoch_scores: For TEST.MEDIAN_EPOCHS, the scores of each validation set by step.
        augmentations: The names of the augmentations that were given in Python.
        hooks: The ``state_dict`` of each of the user's hooks.
        minutes: The --minutes that the run's length was fitted to.
        pace: The fields of the run's ``Pace``, until its --minutes are over.
        last_model: The last step's weights, if the checkpoint's model is an earlier, better one.
    """

    steps_done: int
    settings: Values
    optimizer: dict[int, StateDict]
    scaler: Json
    failed: dict[str, str]
    epoch_scores: dict[int, list[Scores]] = field(default_factory=dict)
    augmentations: list[str] = field(default_factory=list)
    hooks: dict[str, Json] = field(default_factory=dict)
    minutes: float | None = None
    pace: dict[str, float] | None = None
    last_model: StateDict | None = None


@dataclass
class Checkpoint:
    """A file that the plugin wrote. docs/reference/weights.md describes it.

    Attributes:
        model: The model's state dict.
        record: What the tensors alone do not show, from ``weights.provenance.describe``.
        config: Every setting by dotted key. A converted ResNet has none.
        files: The files that the model was trained on.
        trainer: The state to resume from. model_best.pth and converted models have none.
    """

    model: StateDict
    record: Json
    config: Values | None = None
    files: TrainingFiles | None = None
    trainer: TrainerState | None = None

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        """Reads a checkpoint of any released format, without running code from it."""
        return cls.from_dict(path, read_tensor_file(path))

    @classmethod
    def from_dict(cls, path: Path, contents: Json) -> "Checkpoint":
        """Takes the contents of the file ``path``, in any released format."""
        if "gn_plugins" not in contents:
            raise InputError(
                f"{path} has no gn-plugins training state. Give it as --weights, with another "
                "--out. In a script, set MODEL.WEIGHTS and OUTPUT_DIR."
            )
        try:
            require_known_version(path, contents["gn_plugins"]["version"])
            upgrade(contents)
            checkpoint = cls(contents["model"], contents["gn_plugins"], contents.get("config"))
            if contents.get("files") is not None:
                checkpoint.files = _read_files(contents["files"])
            if "trainer" in contents:
                known = {own.name for own in fields(TrainerState)}
                state = {key: value for key, value in contents["trainer"].items() if key in known}
                checkpoint.trainer = TrainerState(**state)
        except (KeyError, TypeError, AttributeError):
            raise InputError(
                f"{path} has a damaged gn_plugins record. Use another checkpoint."
            ) from None
        return checkpoint

    def to_dict(self) -> Json:
        """Returns the contents of the file: only tensors and plain data."""
        contents: Json = {"model": self.model, "gn_plugins": self.record, "config": self.config}
        if self.files is not None:
            contents["files"] = vars(self.files) | {
                "trained": _as_tensor([*self.files.trained]),
                "versions": _as_tensor([*self.files.trained.values()]),
                "left_out": _as_tensor(self.files.left_out),
                "contents": _as_tensor(sorted(self.files.contents)),
                "held_out_contents": _as_tensor(sorted(self.files.held_out_contents)),
            }
        if self.trainer is not None:
            contents["trainer"] = vars(self.trainer)
        return contents


def read_weights(name: str, path: Path | None = None) -> Weights:
    """Reads weights in any known format, without running code from them.

    Args:
        name: A path, a run folder, a URL, or a catalog://, detectron2:// or hf:// name.
        path: The local file, if ``fetch`` has already been called.
    """
    path = path or fetch(name)
    contents = read_tensor_file(path)
    if "gn_plugins" not in contents:
        return weights_in(name, path, contents)
    checkpoint = Checkpoint.from_dict(path, contents)  # It upgrades the contents.
    weights = weights_in(name, path, contents)
    return replace(weights, config=checkpoint.config, files=checkpoint.files)


def dump_run_config(cfg: CfgNode, final: Path) -> str:
    """Returns a run's config.yaml.

    Its MODEL.WEIGHTS is the trained model ``final``, so that detectron2's predictor runs that one.
    """
    final = final.absolute()
    values = {
        "FORMAT_VERSION": FORMAT_VERSION,
        "MODEL.WEIGHTS": str(final),
        "MODEL.TRAINED_WEIGHTS": str(final),
        "MODEL.INITIAL_WEIGHTS": cfg.MODEL.WEIGHTS,
        "OUTPUT_DIR": str(final.parent),
    }
    return changed(cfg, values).dump(allow_unicode=True)


def upgrade(contents: Json) -> None:
    """Brings a checkpoint, or a run's config under "config", to today's format in place."""
    record = contents["gn_plugins"]
    trainer = contents.get("trainer", {})
    if record["version"] < 3:
        if trainer:
            contents["config"] = trainer["settings"]
            contents["files"] = {"fingerprint": trainer["data"]}
        config = contents.get("config") or {}
        # Each deep image was taken at the full range of its type.
        if "settings" in record and "INPUT.VIDEO.NUM_FRAMES" not in record["settings"]:
            record["settings"]["INPUT.VALUE_RANGE"] = list(FULL_RANGE)
            config["INPUT.VALUE_RANGE"] = list(FULL_RANGE)
        # The config named detectron2's model, which counts a batch's padding.
        if config.get(META_ARCH) in OURS_FOR_STOCK:
            config["MODEL.GN.IGNORE_PADDING"] = False

    if trainer:  # A key that came after the run began was at its default.
        trainer["settings"] = flatten(key_defaults()) | trainer["settings"]
    if "trained_on" in contents:  # A Hugging Face export keeps only the files' digests.
        contents["files"] = {"contents": _as_tensor(contents["trained_on"])}

    if record["version"] < 4:
        for config in filter(None, [contents.get("config"), trainer.get("settings")]):
            config.update(_model_of_format_3(config, contents.get("model", {})))
        files = contents.get("files") or {}
        for name in files.keys() & {"contents", "held_out_contents"}:
            files[name] = ~files[name]  # See format_3_identities.
        if "trained" in files:
            files["versions"] = torch.zeros_like(files["trained"])
        # The clock changed the length in the settings as the run went.
        if pace := trainer.pop("pace", None):
            pace["progress"] = trainer["steps_done"] / trainer["settings"]["SOLVER.MAX_ITER"]
            trainer["pace"] = pace if pace["progress"] < 1 else None
    record["version"] = FORMAT_VERSION


def _model_of_format_3(config: Values, tensors: StateDict) -> Values:
    """Returns the values under which ``config`` still gives the model that it gave in format 3."""
    cfg = key_defaults()
    cfg = changed(cfg, differing(cfg, config))
    model = cfg.MODEL
    values: Values = {"TEST.MIXED_PRECISION": False}
    if model.BACKBONE.NAME == "build_timm_fpn_backbone":
        values["MODEL.TIMM.FREEZE_BN"] = False

    # Parts of others kept 32 plain groups. Up to format 2, so did detectron2's RetinaNet backbone.
    backbone = model.BACKBONE.NAME
    values["MODEL.BACKBONE.NAME"] = backbone.replace("32_groups_retinanet", "retinanet_resnet")
    builders = {model.META_ARCHITECTURE, *(part.builder for part in parts_of(cfg))}
    if is_a(cfg, GeneralizedRCNN):
        builders |= {model.ROI_HEADS.NAME, model.ROI_MASK_HEAD.NAME}
    known = {*OURS_FOR_STOCK, *OURS_FOR_STOCK.values(), "Classifier"}
    known.remove("build_retinanet_resnet_fpn_backbone")
    differs = any(
        model.GN[n] != GN_DEFAULTS[n] for n in ("NUM_GROUPS", "CHANNELS_PER_GROUP", "EPS")
    )
    if (differs or model.WEIGHT_STANDARDIZATION) and builders - known:
        values["MODEL.GN.REGROUP"] = False

    # Jittered boxes and IoU scores applied only where our model ran the standard heads as a batch.
    has_bn = any(name.endswith("num_batches_tracked") for name in tensors)
    is_apart = model.GN.BATCHING == "apart" or (model.GN.BATCHING, model.DEVICE) == ("auto", "cpu")
    is_together = model.GN.COMPILE or not is_apart
    rpn = (model.RPN.HEAD_NAME, len(model.RPN.CONV_DIMS), model.ANCHOR_GENERATOR.NAME)
    if (
        inapplicable_settings(cfg)
        or not is_a(with_our_builders(cfg), GNGeneralizedRCNN)
        or rpn != ("StandardRPNHead", 1, "DefaultAnchorGenerator")
        or not (is_together or (model.GN.IGNORE_PADDING and not has_bn))
    ):
        values |= {JITTERED_BOXES: 0, IOU_SCORES: False}
    return differing(cfg, values)


def upgrade_run_config(values: Values) -> Values:
    """Returns a config file's values in today's format.

    Only the config of a run has FORMAT_VERSION among them afterwards.
    """
    values = dict(values)
    version = values.pop("FORMAT_VERSION", None)
    # Up to release 0.3.0 a run did not state its format. It wrote these keys, and from 3 on HOOKS.
    if version is None and "MODEL.CATEGORY_IDS" in values and "VERSION" in values:
        version = 3 if "HOOKS" in values else 2
    if version:
        require_known_version("The run", version)
        upgrade({"gn_plugins": {"version": version}, "config": values})
        values["FORMAT_VERSION"] = 0  # Only the file states it, and no config that is in use.
    return values


def _read_files(saved: Json) -> TrainingFiles:
    empty = _as_tensor([])
    keys = saved.get("trained", empty).tolist()
    return TrainingFiles(
        trained=dict(zip(keys, saved.get("versions", empty).tolist(), strict=False)),
        left_out=saved.get("left_out", empty).tolist(),
        held_out=dict(saved.get("held_out", {})),
        contents=set(saved.get("contents", empty).tolist()),
        fingerprint=saved.get("fingerprint"),
        held_out_contents=set(saved.get("held_out_contents", empty).tolist()),
    )


def _as_tensor(keys: list[int]) -> Tensor:
    return torch.tensor(keys, dtype=torch.int64)
