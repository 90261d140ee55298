"""Giving one class to an image, a video or a vector."""
