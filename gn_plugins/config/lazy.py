"""detectron2's Python configs. Such a file is code, so it is run only when the user names it.

Its model, augmentations and schedule are built as it says. Its other values become keys of our config.
"""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode, LazyConfig, instantiate
from detectron2.modeling import META_ARCH_REGISTRY
from omegaconf import DictConfig, OmegaConf
from torch import nn

from ..errors import InputError
from .keys import get_value

_RESNET, _RPN = "model.backbone.bottom_up", "model.proposal_generator"
# The data and the weights may change these, and the model is built with what they then are.
_OF_THE_MODEL = {
    "MODEL.PIXEL_MEAN": "model.pixel_mean",
    "MODEL.PIXEL_STD": "model.pixel_std",
    "MODEL.BACKBONE.FREEZE_AT": f"{_RESNET}.freeze_at",
    "MODEL.RESNETS.STRIDE_IN_1X1": f"{_RESNET}.stages.stride_in_1x1",
    "MODEL.ROI_HEADS.NUM_CLASSES": "model.roi_heads.num_classes",
    "MODEL.RETINANET.NUM_CLASSES": "model.num_classes",
    "MODEL.SEM_SEG_HEAD.NUM_CLASSES": "model.sem_seg_head.num_classes",
    "MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS": "model.roi_heads.keypoint_head.num_keypoints",
    **{
        f"MODEL.RPN.{when.upper()}_NMS_TOPK_{mode}": f"{_RPN}.{when}_nms_topk.{place}"
        for when in ("pre", "post")
        for place, mode in enumerate(("TRAIN", "TEST"))
    },
}
_OF_THE_RUN = {
    "OUTPUT_DIR": "train.output_dir",
    "SEED": "train.seed",
    "MODEL.WEIGHTS": "train.init_checkpoint",
    "MODEL.MASK_ON": "dataloader.train.mapper.use_instance_mask",
    "MODEL.KEYPOINT_ON": "dataloader.train.mapper.use_keypoint",
    "INPUT.FORMAT": "dataloader.train.mapper.image_format",
    "INPUT.MIN_SIZE_TEST": "dataloader.test.mapper.augmentations.0.short_edge_length",
    "INPUT.MAX_SIZE_TEST": "dataloader.test.mapper.augmentations.0.max_size",
    "DATASETS.TRAIN": "dataloader.train.dataset.names",
    "DATASETS.TEST": "dataloader.test.dataset.names",
    "DATALOADER.NUM_WORKERS": "dataloader.train.num_workers",
    "DATALOADER.FILTER_EMPTY_ANNOTATIONS": "dataloader.train.dataset.filter_empty",
    "SOLVER.IMS_PER_BATCH": "dataloader.train.total_batch_size",
    "SOLVER.MAX_ITER": "train.max_iter",
    "SOLVER.AMP.ENABLED": "train.amp.enabled",
    "SOLVER.CHECKPOINT_PERIOD": "train.checkpointer.period",
    "SOLVER.KEEP_CHECKPOINTS": "train.checkpointer.max_to_keep",
    "SOLVER.BASE_LR": "optimizer.lr",
    "SOLVER.MOMENTUM": "optimizer.momentum",
    "SOLVER.NESTEROV": "optimizer.nesterov",
    "SOLVER.WEIGHT_DECAY": "optimizer.weight_decay",
    "SOLVER.WEIGHT_DECAY_NORM": "optimizer.params.weight_decay_norm",
    "SOLVER.WEIGHT_DECAY_BIAS": "optimizer.params.weight_decay_bias",
    "SOLVER.BIAS_LR_FACTOR": "optimizer.params.bias_lr_factor",
    "SOLVER.BETAS": "optimizer.betas",
    "TEST.EVAL_PERIOD": "train.eval_period",
}
# What may stand in these sections beside the paths above. Anything else would be ignored.
_UNDERSTOOD = {
    "optimizer": {"params"},
    "optimizer.params": {"base_lr"},
    "dataloader.train": {"dataset", "mapper"},
    "dataloader.train.dataset": {"min_keypoints"},
    "dataloader.train.mapper": {
        "is_train",
        "augmentations",
        "recompute_boxes",
        "instance_mask_format",
        "keypoint_hflip_indices",
    },
}
# The Python config stands for the keys that start so.
_REPLACED = (
    "MODEL.",
    "INPUT.MIN_SIZE_TRAIN",
    "INPUT.MAX_SIZE_TRAIN",
    "INPUT.CROP",
    "SOLVER.STEPS",
    "SOLVER.GAMMA",
    "SOLVER.WARMUP_",
    "SOLVER.LR_SCHEDULER_NAME",
)


def read_lazy(path: Path, overrides: Sequence[str]) -> tuple[DictConfig, dict[str, Any]]:
    """The file's contents with ``overrides`` such as train.max_iter=100, and the keys that they set."""
    try:
        lazy = LazyConfig.apply_overrides(LazyConfig.load(str(path)), list(overrides))
    except Exception as error:  # The user's code may raise anything.
        raise InputError(f"{path} does not load: {error!r}") from error
    if "model" not in lazy:
        raise InputError(f"{path} defines no model.")
    paths = _OF_THE_RUN | _OF_THE_MODEL
    paths["TEST.DETECTIONS_PER_IMAGE"] = _limit_path(lazy)
    values = {key: value for key, own in paths.items() if (value := _select(lazy, own)) is not None}
    values["MODEL.META_ARCHITECTURE"] = _registered_base(lazy.model._target_)
    values["MODEL.PYTHON_CONFIG"] = " ".join([str(path), *overrides])
    if "optimizer" in lazy:
        kind = lazy.optimizer._target_
        if kind not in (torch.optim.SGD, torch.optim.AdamW):
            raise InputError(f"{path}: our trainer takes SGD or AdamW, and not {kind}.")
        unstated = {"SOLVER.MOMENTUM": 0, "SOLVER.WEIGHT_DECAY": 0, "SOLVER.BETAS": []}
        if kind is torch.optim.AdamW:
            unstated = {"SOLVER.WEIGHT_DECAY": 0.01, "SOLVER.BETAS": [0.9, 0.999]}
        values = unstated | values | {"SOLVER.OPTIMIZER": kind.__name__}
        values.setdefault("SOLVER.WEIGHT_DECAY_NORM", values["SOLVER.WEIGHT_DECAY"])
    _require_understood(path, lazy)
    return lazy, values


def require_no_replaced_key(keys: Sequence[str]) -> None:
    for key in keys:
        if key.startswith(_REPLACED) and key not in (
            *_OF_THE_MODEL,
            "MODEL.DEVICE",
            "MODEL.WEIGHTS",
            "MODEL.CLASS_NAMES",
        ):
            raise InputError(
                f"{key} would be ignored with a Python config. Set it there, as in train.max_iter=100."
            )


def build_lazy_model(lazy: DictConfig, cfg: CfgNode) -> nn.Module:
    lazy = deepcopy(lazy)
    for key, path in _OF_THE_MODEL.items():
        if _select(lazy, path) is not None:
            OmegaConf.update(lazy, path, get_value(cfg, key))
    if limit := _limit_path(lazy):
        OmegaConf.update(lazy, limit, cfg.TEST.DETECTIONS_PER_IMAGE)
    return instantiate(lazy.model)


def lazy_part(lazy: DictConfig | None, path: str) -> Any:
    """What the config builds at ``path``. None if there is no Python config or no such part."""
    return None if lazy is None else instantiate(OmegaConf.select(lazy, path))


def _limit_path(lazy: DictConfig) -> str:
    if _select(lazy, "model.roi_heads.box_predictor") is not None:
        return "model.roi_heads.box_predictor.test_topk_per_image"
    return (
        "model.max_detections_per_image"
        if _registered_base(lazy.model._target_).endswith("RetinaNet")
        else ""
    )


def _select(lazy: DictConfig, path: str) -> Any:
    value: Any = OmegaConf.select(lazy, path, throw_on_resolution_failure=False) if path else None
    return list(value) if OmegaConf.is_list(value) else value


def _registered_base(model: Any) -> str:
    """The task follows from this. A model of no registered kind is taken for a detector."""
    names: Mapping[Any, str] = {kind: name for name, kind in META_ARCH_REGISTRY}
    return next(
        (names[base] for base in getattr(model, "__mro__", ()) if base in names), "GeneralizedRCNN"
    )


def _require_understood(path: Path, lazy: DictConfig) -> None:
    for section, others in _UNDERSTOOD.items():
        for name in _select(lazy, section) or ():
            if (
                name not in others
                and name != "_target_"
                and f"{section}.{name}" not in _OF_THE_RUN.values()
            ):
                raise InputError(f"{path}: our trainer would ignore {section}.{name}. Remove it.")
