"""Normalization layers. Needs torch alone."""

from .frozen_batch_norm import FrozenBatchNorm
from .group_norm import GroupNorm

__all__ = ["FrozenBatchNorm", "GroupNorm"]
