"""Readers, decoders and loaders."""

from .video import read_clips

__all__ = ["read_clips"]
