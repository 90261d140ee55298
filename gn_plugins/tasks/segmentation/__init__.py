"""Giving each pixel a class: semantic and panoptic segmentation."""
