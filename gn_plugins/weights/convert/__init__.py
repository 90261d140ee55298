"""Turning a trained BN network into a GN one, from unlabelled samples. Needs torch alone."""

from .convert import convert_to_group_norm
from .saving import load_converted, save_converted

__all__ = ["convert_to_group_norm", "load_converted", "save_converted"]
