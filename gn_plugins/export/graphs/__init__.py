"""Each model from raw pixels to final outputs, in tensor ops alone, so that one trace fits any input."""

from typing import Any

from ...errors import InputError
from ..plain import traceable
from ..subject import Subject
from .classifier import ImageGraph, VideoGraph
from .rcnn import RCNNGraph
from .retinanet import RetinaNetGraph

_GRAPHS = (RCNNGraph, RetinaNetGraph, ImageGraph, VideoGraph)


def graph_of(subject: Subject) -> Any:
    """A module with ``input_name`` and ``output_names``."""
    for graph in _GRAPHS:
        if graph.fits(subject.cfg, subject.model):
            return graph(subject.cfg, traceable(subject.model)).eval()
    raise InputError(
        "This format takes Faster and Mask R-CNN, RetinaNet, I3D, and image classifiers without "
        "INPUT.SMALL_IMAGES. It does not support cascades, keypoints or heads of your own. Use --format hub."
    )
