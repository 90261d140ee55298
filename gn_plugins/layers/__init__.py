"""Normalization layers. Needs torch alone."""

from .group_norm import GroupNorm

__all__ = ["GroupNorm"]
