"""Heads with our norms."""
