"""detectron2's Python configs. Such a file is code, so it is run only when the user names it.

Its model, augmentations and schedule are built as it says. Its other values become our keys.
"""

from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode, LazyConfig, instantiate
from detectron2.modeling import META_ARCH_REGISTRY
from omegaconf import DictConfig, OmegaConf
from torch import nn

from ..errors import InputError
from .keys import Values, get_value

# The data and the weights may change these, and the model is built with what they then are.
_MODEL_PATHS = {
    "MODEL.PIXEL_MEAN": "model.pixel_mean",
    "MODEL.PIXEL_STD": "model.pixel_std",
    "MODEL.BACKBONE.FREEZE_AT": "model.backbone.bottom_up.freeze_at",
    "MODEL.RESNETS.STRIDE_IN_1X1": "model.backbone.bottom_up.stages.stride_in_1x1",
    "MODEL.ROI_HEADS.NUM_CLASSES": "model.roi_heads.num_classes",
    "MODEL.RETINANET.NUM_CLASSES": "model.num_classes",
    "MODEL.SEM_SEG_HEAD.NUM_CLASSES": "model.sem_seg_head.num_classes",
    "MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS": "model.roi_heads.keypoint_head.num_keypoints",
    "MODEL.RPN.PRE_NMS_TOPK_TRAIN": "model.proposal_generator.pre_nms_topk.0",
    "MODEL.RPN.PRE_NMS_TOPK_TEST": "model.proposal_generator.pre_nms_topk.1",
    "MODEL.RPN.POST_NMS_TOPK_TRAIN": "model.proposal_generator.post_nms_topk.0",
    "MODEL.RPN.POST_NMS_TOPK_TEST": "model.proposal_generator.post_nms_topk.1",
}
_RUN_PATHS = {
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
_NOT_REPLACED = (*_MODEL_PATHS, "MODEL.DEVICE", "MODEL.WEIGHTS", "MODEL.CLASS_NAMES")
# torch's defaults, for what a Python config leaves unsaid.
_OPTIMIZER_DEFAULTS: dict[type, Values] = {
    torch.optim.SGD: {"SOLVER.MOMENTUM": 0, "SOLVER.WEIGHT_DECAY": 0, "SOLVER.BETAS": []},
    torch.optim.AdamW: {"SOLVER.WEIGHT_DECAY": 0.01, "SOLVER.BETAS": [0.9, 0.999]},
}


def read_lazy(path: Path, overrides: list[str]) -> tuple[DictConfig, Values]:
    """Runs a Python config.

    Args:
        path: The file.
        overrides: Words such as ``train.max_iter=100``.

    Returns:
        The file's contents, and the values that they give to our keys.
    """
    try:
        lazy = LazyConfig.apply_overrides(LazyConfig.load(str(path)), overrides)
    except Exception as error:  # The user's code may raise anything.
        raise InputError(f"{path} does not load: {error!r}") from error
    if "model" not in lazy:
        raise InputError(f"{path} defines no model.")
    values = {}
    for key, lazy_path in (_RUN_PATHS | _model_paths(lazy)).items():
        value = _select(lazy, lazy_path)
        if value is not None:
            values[key] = value
    values["MODEL.META_ARCHITECTURE"] = _meta_architecture(lazy)
    values["MODEL.PYTHON_CONFIG"] = " ".join([str(path), *overrides])
    if "optimizer" in lazy:
        kind = lazy.optimizer._target_
        if kind not in _OPTIMIZER_DEFAULTS:
            raise InputError(f"{path}: our trainer takes SGD or AdamW, and not {kind}.")
        values = _OPTIMIZER_DEFAULTS[kind] | values
        values["SOLVER.OPTIMIZER"] = kind.__name__
        values.setdefault("SOLVER.WEIGHT_DECAY_NORM", values["SOLVER.WEIGHT_DECAY"])
    _require_understood(path, lazy)
    return lazy, values


def require_no_replaced_key(values: Values) -> None:
    """Raises ``InputError`` for a key that has no effect beside a Python config."""
    for key in values:
        if key.startswith(_REPLACED) and key not in _NOT_REPLACED:
            raise InputError(
                f"{key} would be ignored with a Python config. "
                "Set it there, as in train.max_iter=100."
            )


def build_lazy_model(lazy: DictConfig, cfg: CfgNode) -> nn.Module:
    """Builds a Python config's model, with the values that the data and weights gave ``cfg``."""
    lazy = deepcopy(lazy)
    for key, path in _model_paths(lazy).items():
        if key == "TEST.DETECTIONS_PER_IMAGE" or _select(lazy, path) is not None:
            OmegaConf.update(lazy, path, get_value(cfg, key))
    return instantiate(lazy.model)


def lazy_part(lazy: DictConfig | None, path: str) -> Any:
    """Builds the object at ``path``. Returns None if there is no Python config or no such part."""
    if lazy is None:
        return None
    return instantiate(OmegaConf.select(lazy, path))


def _model_paths(lazy: DictConfig) -> dict[str, str]:
    """Returns where this model's config holds each of our keys."""
    if _select(lazy, "model.roi_heads.box_predictor") is not None:
        limit = "model.roi_heads.box_predictor.test_topk_per_image"
    elif _meta_architecture(lazy).endswith("RetinaNet"):
        limit = "model.max_detections_per_image"
    else:
        return _MODEL_PATHS
    return _MODEL_PATHS | {"TEST.DETECTIONS_PER_IMAGE": limit}


def _select(lazy: DictConfig, path: str) -> Any:
    value: Any = OmegaConf.select(lazy, path, throw_on_resolution_failure=False)
    if OmegaConf.is_list(value):
        return list(value)
    return value


def _meta_architecture(lazy: DictConfig) -> str:
    """Returns the model's nearest registered base. A model with none is taken for a detector."""
    names = {kind: name for name, kind in META_ARCH_REGISTRY}
    for base in getattr(lazy.model._target_, "__mro__", ()):
        if base in names:
            return names[base]
    return "GeneralizedRCNN"


def _require_understood(path: Path, lazy: DictConfig) -> None:
    for section, others in _UNDERSTOOD.items():
        for name in _select(lazy, section) or ():
            is_known = name in others or name == "_target_"
            if not is_known and f"{section}.{name}" not in _RUN_PATHS.values():
                raise InputError(f"{path}: our trainer would ignore {section}.{name}. Remove it.")
