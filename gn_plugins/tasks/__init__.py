"""The tasks. Each is one class that registers itself, and nothing outside this package branches on one."""

from .base import Table, Task, check_settings, register_task, task_for, task_of
from .results import Results

# A later one is asked first, so the task that takes any model comes first.
# isort: off
from .detection.task import Detection
from .detection.keypoints import Keypoints
from .segmentation.semantic import SemanticSegmentation
from .segmentation.panoptic import PanopticSegmentation
from .classification.task import ImageClassification, VectorClassification, VideoClassification

__all__ = [
    "Detection",
    "ImageClassification",
    "Keypoints",
    "PanopticSegmentation",
    "Results",
    "SemanticSegmentation",
    "Table",
    "Task",
    "VectorClassification",
    "VideoClassification",
    "check_settings",
    "register_task",
    "task_for",
    "task_of",
]
