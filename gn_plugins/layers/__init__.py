"""Normalization layers, which need only torch."""

from ..ops import recomputing
from .batch_norm import BatchRenorm, SubBatchNorm
from .frozen_batch_norm import FrozenBatchNorm
from .group_norm import GroupNorm
from .weight_norm import WeightNormGain

__all__ = [
    "BatchRenorm",
    "FrozenBatchNorm",
    "GroupNorm",
    "SubBatchNorm",
    "WeightNormGain",
    "recomputing",
]
