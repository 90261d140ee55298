"""The record that our checkpoints keep of the model that they came from."""

from typing import Any

from torch import Tensor, nn

from ..errors import InputError
from .contents import ADOPTED_KEYS, Weights
from .rename import canonical_layer

# engine/checkpoint.py has the migrations from the earlier versions.
FORMAT_VERSION = 4

# These change a trained model's results without changing the shape of a tensor.
RESNET_KEYS = ("MODEL.RESNETS.RES5_DILATION",)
VIDEO_KEYS = ("INPUT.VIDEO.NUM_FRAMES", "INPUT.VIDEO.STRIDE", "INPUT.VIDEO.FPS")
# How a video is tested, by the names that results.json and classify_video give the keys.
PROTOCOL_KEYS = {
    **dict(zip(("frames", "stride", "fps"), VIDEO_KEYS, strict=True)),
    "clips": "TEST.NUM_CLIPS",
    "crops": "TEST.NUM_CROPS",
}
STEM_TIME_STRIDE = "MODEL.I3D.STEM_TIME_STRIDE"
SLOW = "MODEL.I3D.SLOW"
STANDARDIZATION = "MODEL.WEIGHT_STANDARDIZATION"
_VALUE_RANGE = "INPUT.VALUE_RANGE"
IMAGE_KEYS = ("INPUT.CROP_SIZE", "INPUT.MIN_SIZE_TEST", "INPUT.SMALL_IMAGES", _VALUE_RANGE)
_POOLER = ("POOLER_TYPE", "POOLER_RESOLUTION", "POOLER_SAMPLING_RATIO")
MASK_KEYS = tuple(f"MODEL.ROI_MASK_HEAD.{name}" for name in _POOLER)
KEYPOINT_KEYS = ("MODEL.KEYPOINT_NAMES", *(f"MODEL.ROI_KEYPOINT_HEAD.{name}" for name in _POOLER))
RETINANET_KEYS = ("MODEL.RETINANET.IN_FEATURES", "MODEL.RETINANET.BBOX_REG_WEIGHTS")
_PYRAMID_KEYS = (*RESNET_KEYS, "MODEL.FPN.FUSE_TYPE", _VALUE_RANGE)
SEMANTIC_KEYS = (*_PYRAMID_KEYS, "MODEL.SEM_SEG_HEAD.COMMON_STRIDE")
DETECTOR_KEYS = (
    *_PYRAMID_KEYS,
    "MODEL.ANCHOR_GENERATOR.NAME",
    "MODEL.ANCHOR_GENERATOR.SIZES",
    "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS",
    "MODEL.ANCHOR_GENERATOR.OFFSET",
    "MODEL.RPN.IN_FEATURES",
    "MODEL.RPN.BBOX_REG_WEIGHTS",
    "MODEL.ROI_HEADS.IN_FEATURES",
    "MODEL.ROI_BOX_HEAD.BBOX_REG_WEIGHTS",
    "MODEL.ROI_BOX_CASCADE_HEAD.BBOX_REG_WEIGHTS",
    *(f"MODEL.ROI_BOX_HEAD.{name}" for name in _POOLER),
)
RECORDED_KEYS = (
    ADOPTED_KEYS
    + VIDEO_KEYS
    + DETECTOR_KEYS
    + MASK_KEYS
    + KEYPOINT_KEYS
    + RETINANET_KEYS
    + SEMANTIC_KEYS
)


def record_in(state: object) -> dict[str, Any] | None:
    """Returns the record in the state dict of a model that another trainer has saved, if any."""
    layers = getattr(state, "_metadata", {})
    record = layers.get("backbone", {}).get("gn_plugins")
    norms = {canonical_layer(name): own["gn"] for name, own in layers.items() if "gn" in own}
    return record and record | {"group_norms": record["group_norms"] | norms}


def group_norms(model: nn.Module) -> dict[str, dict[str, Any]]:
    """Returns each GN's groups and eps, by the layer's canonical name."""
    return {
        canonical_layer(name): {"groups": layer.num_groups, "eps": layer.eps}
        for name, layer in model.named_modules()
        if isinstance(layer, nn.GroupNorm)
    }


def from_record(source: str, tensors: dict[str, Tensor], record: dict[str, Any]) -> Weights:
    """Returns the weights with these canonical tensors and this record from ``describe``."""
    try:
        return Weights(
            source,
            tensors,
            norm=record["norm"],
            settings=dict(record["settings"]),
            class_names=list(record["class_names"]),
            category_ids=list(record["category_ids"]),
            group_norms=dict(record["group_norms"]),
            weight_norms=[str(name) for name in record.get("weight_norms", [])],
            standardized=bool(record.get("weight_standardization")),
            threshold=None if record.get("threshold") is None else float(record["threshold"]),
            licence=str(record.get("licence", "")),
        )
    except (KeyError, TypeError, ValueError):
        raise InputError(
            f"{source} has a damaged gn_plugins record. Use another checkpoint."
        ) from None


def require_known_version(name: object, version: object) -> None:
    if not isinstance(version, int):
        raise InputError(f"{name} has a damaged gn_plugins record. Use another checkpoint.")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{name} has format version {version}, and this gn-plugins reads up to "
            f"{FORMAT_VERSION}. Upgrade gn-plugins."
        )
