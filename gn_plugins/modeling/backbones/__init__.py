"""Backbones with our norms."""
