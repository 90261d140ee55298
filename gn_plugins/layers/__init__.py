"""Normalization layers, which need only torch."""

from ..ops import recomputing
from .batch_norm import BatchRenorm, FrozenBatchNorm, SubBatchNorm
from .group_norm import GroupNorm, video_norm
from .weight_norm import WeightNormGain

__all__ = [
    "BatchRenorm",
    "FrozenBatchNorm",
    "GroupNorm",
    "SubBatchNorm",
    "WeightNormGain",
    "recomputing",
    "video_norm",
]
