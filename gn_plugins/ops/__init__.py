"""The arithmetic of Group Normalization. Needs torch alone."""

from .group_norm import group_norm

__all__ = ["group_norm"]
