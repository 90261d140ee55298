"""The arithmetic of Group Normalization. Needs torch alone."""

from .group_norm import group_norm
from .recompute import recomputing

__all__ = ["group_norm", "recomputing"]
