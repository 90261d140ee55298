"""The arithmetic of Group Normalization. Needs torch alone."""

from .group_norm import Extents, group_norm

__all__ = ["Extents", "group_norm"]
