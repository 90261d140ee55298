"""Writes a trained model in forms that run without this package."""

from .formats import FORMATS
from .subject import Subject

__all__ = ["FORMATS", "Subject"]
