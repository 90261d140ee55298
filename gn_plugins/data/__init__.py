"""Readers, decoders and loaders."""

from .dataset import Dataset
from .findings import Findings
from .records import Record
from .video.clips import read_clips

__all__ = ["Dataset", "Findings", "Record", "read_clips"]
